import sys
from pathlib import Path

from ssm_megatron_launch.recipes.reference import PAGE, generated_files

if not PAGE.is_file():
    print("error: run this in the root of a checkout", file=sys.stderr)
    sys.exit(2)
for path, text in generated_files(Path()).items():
    path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}")
