"""Where the examples put their plots."""

from pathlib import Path

import matplotlib.pyplot as plt


def save(name):
    path = Path("output", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    plt.tight_layout()
    plt.savefig(path, dpi=110)
    plt.close()
    print(f"Saved {path}")
