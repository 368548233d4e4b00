import sys

from tests.simulation import runs

print(runs.score(range(int(sys.argv[1]) if sys.argv[1:] else 1000)))
