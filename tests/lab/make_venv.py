"""Makes the virtual environment. Run as a script, by whatever Python the machine has."""

import importlib.util
import os
import shutil
import subprocess
import sys

OLDEST = (3, 11)

if sys.version_info < OLDEST:
    sys.exit("error: vk needs Python 3.11 or later. Name one, as in `make PYTHON=python3.12 demo`.")
if not importlib.util.find_spec("ensurepip") and shutil.which("apt-get"):
    package = f"python{sys.version_info.major}.{sys.version_info.minor}-venv"
    print(f"This Python cannot make environments without {package}, and apt needs root for that.")
    apt = ["sudo", "apt-get", "-qq"] if os.geteuid() else ["apt-get", "-qq"]
    if not shutil.which(apt[0]):
        sys.exit(f"error: there is no sudo here. Have {package} installed, and try again.")
    subprocess.call([*apt, "update"])
    subprocess.call([*apt, "install", "--yes", package])
sys.exit(subprocess.call([sys.executable, "-m", "venv", sys.argv[1]]))
