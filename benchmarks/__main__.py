import argparse
import importlib
import platform

import torch

NAMES = [
    "scalars",
    "meters",
    "ranks",
    "store",
    "media",
    "mlflow_store",
    "anywhere",
    "digits",
    "frameworks",
    "scaling",
    "many_runs",
    "page",
    "gpu",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", help=f"by default all of: {' '.join(NAMES)}")
    chosen = parser.parse_args().names or NAMES
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}")
    for name in chosen:
        importlib.import_module(f"benchmarks.{name}").main()
