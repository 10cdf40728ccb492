"""Prints the seconds that DuckDB takes for a query, and the last number of its answer."""

import sys
import time

import duckdb

connection: duckdb.DuckDBPyConnection = duckdb.connect()
connection.execute("set enable_progress_bar = false")
start: float = time.perf_counter()
number: int = connection.execute(sys.argv[1]).fetchall()[-1][-1]
print(time.perf_counter() - start, number)
