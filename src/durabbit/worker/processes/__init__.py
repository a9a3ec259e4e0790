"""Activities with `process=True`. `pool.py` begins with the theory of operation."""
