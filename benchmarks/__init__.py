"""durabbit, DBOS and the limit of the design on the same three workloads. See README.md."""
