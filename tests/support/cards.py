"""Small language models that need no transformers to make, and ways to read their cards."""

import json
import re
import shlex

from tests.released import sources
from tests.support.files import write

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def language_model(name="wide", folder=None, template=None, **settings):
    """One of the released sources. `settings` change its language model's config."""
    path = sources.build(name).rename(folder or name)
    config = json.loads((path / "config.json").read_text())
    config.get("text_config", config).update(settings)
    write(path / "config.json", config)
    if template:
        write(path / "chat_template.jinja", template)
    return path


def commands_in(card):
    lines = "\n".join(re.findall(r"```sh\n(.*?)\n```", card, re.DOTALL)).splitlines()
    return [shlex.split(line) for line in lines if not line.startswith("hubconv")]


def first_table(card):
    """Each row's cells by their headings."""
    heading, _, *rows = re.search(r"(?m)(^\|.*\n)+", card)[0].splitlines()
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in (heading, *rows)]
    return [dict(zip(cells[0], row, strict=True)) for row in cells[1:]]
