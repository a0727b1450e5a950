"""Names that arguments and flags take. They lie apart, so that checking one imports no PyG."""

REORDERINGS = ("degree", "rcm", "metis")
PARTS = ("train", "val", "test")
TASKS = ("auto", "classification", "regression")
LAYOUTS = ("edges", "matrix", "edge_index", "metis")
JSON_LISTS = ("ids", "values")
GRAPH_MODES = ("directed", "undirected", "undirected_directed_kernel")
DECIMAL_MARKS = (".", ",")
