"""What the Makefile, the tests and the benchmarks need around them. Standard library only."""
