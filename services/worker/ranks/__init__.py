"""The processes of a tensor- or pipeline-parallel worker, and the commands that drive them."""
