"""Pure arithmetic: op formulas, hardware profiles, floors and recoverable time."""
