import sys

from tests.simulation import runs

count, first = [*map(int, sys.argv[1:]), 0][:2] if sys.argv[1:] else (1000, 0)
print(runs.score(range(first, first + count)))
