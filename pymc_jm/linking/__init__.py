"""Running a PyTensor graph on machine code that was compiled once, whatever the graph."""
