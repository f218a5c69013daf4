"""Fills each target's corpus with sound files to start from."""

import struct
import zipfile
from pathlib import Path

GOLDEN = Path(__file__).parent.parent / "tests" / "golden"
CORPUS = Path(__file__).parent / "corpus"
JOURNAL_MAGIC = b"TTJOURN1"


def main() -> None:
    whole, killed = ((GOLDEN / f"{name}.parquet").read_bytes() for name in ("whole", "killed"))
    [footer_length] = struct.unpack("<I", whole[-8:-4])
    seeds = {"journal": killed.removeprefix(JOURNAL_MAGIC), "seal": whole, "footer": whole[-8 - footer_length :]}
    for target in (*seeds, "bundle"):
        (CORPUS / target).mkdir(parents=True, exist_ok=True)
    for target, seed in seeds.items():
        (CORPUS / target / "golden").write_bytes(seed)
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(CORPUS / "bundle" / f"method{method}", "w", method) as archive:
            archive.writestr("run/a.parquet", whole[:100])
            with archive.open("run/b.parquet", "w", force_zip64=True) as entry:
                entry.write(killed[:100])


if __name__ == "__main__":
    main()
