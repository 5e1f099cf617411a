"""Runs a command in an emulated machine that has RDMA verbs, from Linux's Soft-RoCE driver.

    python tests/kv_transfer/rdma_guest.py COMMAND ...

The guest sees this host's files read-only, and has no network but its own. It needs x86-64 Debian
with fresh package lists. QEMU, a kernel and the verbs libraries are unpacked under ~/.cache;
nothing is installed.
"""

import lzma
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SECONDS = 1500
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton-rdma")
TREE = CACHE / "tree"
LIBRARIES = [TREE / top / "x86_64-linux-gnu" for top in ("usr/lib", "lib")]
PACKAGES = ["qemu-system-x86", "qemu-system-data", "seabios", "busybox-static", "iproute2"]
PACKAGES += ["libibverbs1", "ibverbs-providers"]
DRIVERS = ["virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "ib_uverbs", "rdma_rxe"]
VERDICT = "the command's status: "

BOOT = """#!/busybox sh
for driver in /drivers/*; do /busybox insmod $driver; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=1048576 files /root
for each in proc:proc sysfs:sys devtmpfs:dev tmpfs:dev/shm tmpfs:run; do
    /busybox mkdir -p /root/${{each#*:}}
    /busybox mount -t ${{each%:*}} none /root/${{each#*:}}
done
/busybox chroot /root /usr/bin/env {environment} /bin/sh -ec {script}
echo "{verdict}$?"
/busybox poweroff -f
"""
SET_UP = """
ulimit -l unlimited
ip link set lo up
ip link add wire up type dummy
ip address add 198.51.100.1/24 dev wire
rdma link add soft0 type rxe netdev wire
"""


def unpack_packages():
    if (CACHE / "complete").exists():
        return
    archives = CACHE / "archives"
    (archives / "partial").mkdir(parents=True, exist_ok=True)
    about_kernel = subprocess.check_output(["apt-cache", "show", "linux-image-amd64"], text=True)
    kernel = re.search(r"^Depends: (\S+)", about_kernel, re.MULTILINE)[1]
    subprocess.run(["apt-get", "download", "-q", kernel], cwd=archives, check=True)
    only_fetch = ["--download-only", "--reinstall", "--no-install-recommends", "--yes", "-q"]
    where = f"--option=Dir::Cache::Archives={archives}"
    subprocess.run(["apt-get", "install", *only_fetch, where, *PACKAGES], check=True)
    for archive in archives.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, TREE], check=True)
        archive.unlink()
    (CACHE / "complete").touch()


def drivers_in_order():
    """The code of each driver, after that of the drivers that it needs."""
    files = {path.name.split(".")[0].replace("-", "_"): path for path in TREE.rglob("*.ko*")}
    loaded = {}

    def visit(name):
        if name not in loaded and name in files:  # the others are built in
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for needed in re.search(rb"depends=([\w,-]*)\0", code)[1].decode().split(","):
                visit(needed.replace("-", "_"))
            loaded[name] = code

    for name in DRIVERS:
        visit(name)
    return list(loaded.values())


def guest_environment(scratch):
    # NIXL's wheels bring a libibverbs under a private name, which knows no Soft-RoCE.
    for private in Path(sysconfig.get_path("platlib")).glob("nixl*.libs/libibverbs-*"):
        if not (link := scratch / private.name).exists():
            link.symlink_to(LIBRARIES[0] / "libibverbs.so.1")
    folders = ["usr/sbin", "usr/bin", "sbin", "bin"]
    return {
        "PATH": ":".join(f"{root}/{folder}" for root in ("", TREE) for folder in folders),
        "LD_LIBRARY_PATH": ":".join(map(str, [scratch, *LIBRARIES, LIBRARIES[0] / "libibverbs"])),
        "RDMAV_DRIVERS": "rxe",
        "OMP_NUM_THREADS": "1",
        "HOME": "/run",
        "TMPDIR": "/run",
    }


def write_ramdisk(scratch, command):
    root = scratch / "ramdisk"
    for folder in ("drivers", "root"):
        (root / folder).mkdir(parents=True)
    for number, code in enumerate(drivers_in_order()):
        (root / "drivers" / f"{number:03}.ko").write_bytes(code)
    busybox = next(path for path in TREE.glob("**/bin/busybox"))
    boot = BOOT.format(
        environment=shlex.join(f"{k}={v}" for k, v in guest_environment(scratch).items()),
        script=shlex.quote(f"{SET_UP}cd {shlex.quote(os.getcwd())}\n{shlex.join(command)}"),
        verdict=VERDICT,
    )
    for name, content in (("busybox", busybox.read_bytes()), ("init", boot.encode())):
        (root / name).write_bytes(content)
        (root / name).chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = subprocess.check_output([busybox, "cpio", "-oHnewc"], input=names.encode(), cwd=root)
    (scratch / "ramdisk.cpio").write_bytes(archive)
    return scratch / "ramdisk.cpio"


def run_in_guest(command):
    unpack_packages()
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        machine = [
            *("timeout", str(SECONDS), TREE / "usr/bin/qemu-system-x86_64"),
            *("-nodefaults", "-nographic", "-no-reboot", "-serial", "stdio"),
            *("-machine", "accel=tcg", "-cpu", "max", "-smp", "2", "-m", "4G"),
            *("-L", TREE / "usr/share/seabios", "-L", TREE / "usr/share/qemu"),
            *("-fsdev", "local,id=files,path=/,readonly=on,security_model=none,multidevs=remap"),
            *("-device", "virtio-9p-pci,fsdev=files,mount_tag=files"),
            *("-kernel", max(TREE.glob("boot/vmlinuz-*"))),
            *("-initrd", write_ramdisk(Path(scratch), command)),
            *("-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"),
        ]
        environment = os.environ | {
            "LD_LIBRARY_PATH": ":".join(map(str, LIBRARIES)),
            "QEMU_MODULE_DIR": str(LIBRARIES[0] / "qemu"),
        }
        status = "the guest stopped before the command had ended"
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(machine, env=environment, errors="replace", **pipes) as guest:
            for line in guest.stdout:
                print(re.sub(r"\x1b(c|\[[?\d;]*\w)", "", line), end="", flush=True)
                if line.startswith(VERDICT):
                    status = int(line.removeprefix(VERDICT))
        return status


if __name__ == "__main__":
    sys.exit(run_in_guest(sys.argv[1:]))
