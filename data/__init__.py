"""Hardware profiles, op formulas, the ATen table and the inputs of the demo."""
