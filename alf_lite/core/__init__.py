"""What makes a module an ensemble: its record, the graph copy, stacking, initialisation and plans."""
