"""This package as a wheel, for a project to carry, made without any build tools.

https://packaging.python.org/en/latest/specifications/binary-distribution-format/
"""

import base64
import hashlib
import io
import re
import zipfile

from ... import __version__
from ...system import package_data

NAME = f"cog_llm-{__version__}-py3-none-any.whl"

_INFO = f"cog_llm-{__version__}.dist-info"
# Cog warns of these two in a project's requirements, so the wheel pins them. It states no other
# dependency, since a project pins its own, and a GPU image leaves some out.
COG_PIN = re.compile(r"^cog(?:let)?==.*\n", re.M)
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: cog-llm\nVersion: {__version__}\n"
    "Requires-Python: >=3.11\n",
    "WHEEL": "Wheel-Version: 1.0\nGenerator: cog-llm\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "entry_points.txt": "[console_scripts]\ncog-llm = cog_llm.cli:main\n",
}


def wheel_bytes() -> bytes:
    """Return the wheel. The same package gives the same bytes, however it was installed."""
    package = package_data.PACKAGE
    paths = {
        f"cog_llm/{package_data.IN_WHEEL}/{name}": package_data.TOP / name
        for name in package_data.FILES
    }
    for path in [*package.rglob("*.py"), *package.rglob("static/*"), package / "py.typed"]:
        paths[path.relative_to(package.parent).as_posix()] = path
    files = {name: path.read_bytes() for name, path in sorted(paths.items())}
    files |= {f"{_INFO}/{name}": text.encode() for name, text in _METADATA.items()}
    pins = COG_PIN.findall((package_data.TOP / "requirements.txt").read_text(encoding="utf-8"))
    files[f"{_INFO}/METADATA"] += "".join(f"Requires-Dist: {pin}" for pin in pins).encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
