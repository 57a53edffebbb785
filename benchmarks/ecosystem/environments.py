"""An environment for each library, since their requirements conflict.

Each sees the packages of the Python that made it, behind its own, so torch is installed only once.
"""

import subprocess
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

#: For each script in `libraries`, what it needs. The first is the library itself.
REQUIREMENTS = {
    "forecasting": ["pytorch-forecasting"],
    "neuralforecast": ["neuralforecast"],
    "darts": ["darts[torch]"],
    "chemprop": ["chemprop"],
    "scvi": ["scvi-tools"],
    "tabular": ["pytorch-tabular"],
    "lightly": ["lightly"],
    "detection": ["torchvision"],
    "monai": ["monai"],
    "torchgeo": ["torchgeo"],
    "anomalib": ["anomalib"],
    "diffusers": ["diffusers"],
}


def prepare(name: str, root: Path) -> Path:
    """Install a library under `root`, unless that has been done. Gives the Python to run it with."""
    folder = root.absolute() / name
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists():
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
        kept = [f"{each.name}=={each.version}" for each in distributions() if each.name in ("torch", "torchvision")]
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*install, *kept, *REQUIREMENTS[name]], check=True)
        done.touch()
    return python
