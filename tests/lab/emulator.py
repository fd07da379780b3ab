"""Runs a command on Debian's kernel with cgroups version 2, whatever this machine has.

qemu emulates the machine, so it needs no KVM. The machine has no disk and no network device. It
sees this machine's programs, the checkout and the lab's cache, and what it writes stays in its
memory.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.lab import busybox, debian, host, image, tools
from tests.lab.options import ROOT, VARIABLES, LabError, Options

QEMU = "qemu-system-x86_64"
KERNEL = "linux-image-amd64"
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
MEMORY = "6G"
# The machine's clock advances a nanosecond for each instruction. However slow the emulation is,
# no deadline of Kubernetes or of the lab then passes early.
CLOCK = ("-icount", "shift=0", "-rtc", "clock=vm")
# The last three spare the emulator work that only a real processor gains from.
KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 nokaslr"
EXIT_MARK = "The emulated machine's command exited with "


def run(command):
    """Boot the machine, run the command in the checkout, and return its exit status."""
    if platform.machine() != "x86_64":
        raise LabError("the emulated machine runs this machine's programs, which must be amd64.")
    host.install_packages("kmod")
    if not host.which(QEMU):
        host.apt_install("qemu-system-x86")
    tools.fetch(Options.choose())  # The machine can download nothing.
    busybox.archive()
    kernel = tools.cached("kernel", KERNEL, _unpack_kernel)
    folders = [Path("/usr"), Path("/etc"), Path(host.cni_folder()), ROOT, tools.cache()]
    shares = outermost([*folders, Path(sys.prefix), Path(sys.base_prefix)])
    tools.say("booting Debian's kernel under qemu")
    with tempfile.TemporaryDirectory(prefix="vk-emulator-") as work:
        initramfs = _initramfs(Path(work), kernel, shares, command)
        return _follow(_qemu_command(kernel, initramfs, shares))


def outermost(folders):
    """The folders that are inside none of the others."""
    return sorted({each for each in folders if not set(each.parents) & set(folders)})


def _unpack_kernel(folder):
    tools.say(f"fetching {KERNEL} with apt")
    subprocess.run(["apt-get", "-qq", "update"])  # A stale list may still do.
    needs = subprocess.run(["apt-cache", "depends", KERNEL], capture_output=True, text=True)
    packages = [word for word in needs.stdout.split()[1:] if word.startswith("linux-image-")]
    if not packages:
        raise LabError(f"apt knows no {KERNEL}. Run this on Debian.")
    with tempfile.TemporaryDirectory(dir=folder) as work:
        image.run("apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", packages[0], cwd=work)
        debian.unpack(list(Path(work).glob("*.deb")), folder)
    image.run(host.which("depmod"), "--basedir", folder, _modules(folder).name)


def _modules(kernel):
    (folder,) = (kernel / "lib/modules").iterdir()
    return folder


def _initramfs(work, kernel, shares, command):
    root = work / "root"
    for name in ("bin", "modules"):
        (root / name).mkdir(parents=True)
    shutil.copy(host.static_busybox(), root / "bin/busybox")
    shutil.copy(Path(__file__).with_suffix(".sh"), root / "init")
    (root / "init").chmod(0o755)
    modprobe = [host.which("modprobe"), "-d", kernel, "-S", _modules(kernel).name]
    plan = image.run(*modprobe, "--show-depends", "--all", *BOOT_MODULES).splitlines()
    files = dict.fromkeys(Path(line.split()[1]) for line in plan if line.startswith("insmod "))
    for place, file in enumerate(files):
        shutil.copy(file, root / "modules" / f"{place:02}-{file.name}")
    (root / "shares").write_text("".join(f"{share}\n" for share in shares))
    (root / "kernel").write_text(str(_modules(kernel)))
    (root / "command").write_text(_script(command))
    pack = '"$0" find . | "$0" cpio -o -H newc >../initramfs'
    image.run("sh", "-c", pack, host.static_busybox(), cwd=root)
    return work / "initramfs"


def _script(command):
    kept = {name: os.environ[name] for name in (*VARIABLES, "VENV") if name in os.environ}
    kept |= {"HOME": "/root", "PATH": host.SYSTEM_PATH, tools.CACHE_VARIABLE: tools.cache()}
    settings = [f"{name}={value}" for name, value in kept.items()]
    # Through a pipe, so that no program takes the console for a user's terminal.
    return f"""
        cd {shlex.quote(str(ROOT))}
        {shlex.join(["env", *settings, *command])} </dev/null 2>&1 | cat
        echo "{EXIT_MARK}${{PIPESTATUS[0]}}"
        {host.static_busybox()} poweroff -f
    """


def _qemu_command(kernel, initramfs, shares):
    (program,) = kernel.glob("boot/vmlinuz-*")
    command = [host.which(QEMU), "-accel", "tcg", "-cpu", "Westmere", "-smp", "1", "-m", MEMORY]
    command += [*CLOCK, "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"]
    command += ["-no-reboot", "-kernel", program, "-initrd", initramfs, "-append", KERNEL_FLAGS]
    for number, share in enumerate(shares):
        path = str(share).replace(",", ",,")
        settings = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={path},mount_tag=share{number},{settings}"]
    return command


def _follow(command):
    """Run qemu and print its console. Returns the status that the machine's command ended with."""
    status = None
    console = {"stdout": subprocess.PIPE, "text": True, "errors": "replace"}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **console) as qemu:
        try:
            for line in qemu.stdout:
                print(line, end="", flush=True)
                if EXIT_MARK in line:
                    status = int(line.partition(EXIT_MARK)[2])
        finally:
            qemu.kill()
    if status is None:
        raise LabError("the emulated machine stopped before its command ended; see above.")
    return status
