"""`python -m codegen DUMP_TABLES` rewrites the generated files."""

import sys
from pathlib import Path

from codegen import model, reference, wrappers


def generate(dump_tables: Path) -> dict[Path, str]:
    """Return the text that each generated file should have."""
    methods, without_effect = model.load(dump_tables)
    return {
        wrappers.PATH: wrappers.render(methods),
        reference.PATH: reference.render(methods, without_effect),
    }


if __name__ == "__main__":
    try:
        for path, text in generate(Path(sys.argv[1])).items():
            path.write_text(text)
    except model.DescriptionError as error:
        sys.exit(str(error))
