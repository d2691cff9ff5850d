"""The schema, connections and writes."""
