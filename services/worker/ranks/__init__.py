"""The processes of a worker, on one host or several, and the commands that drive them."""
