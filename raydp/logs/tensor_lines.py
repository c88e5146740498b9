"""Reads lines such as `LOSS @ 10 tensor(2.3, device='cuda:0')`, in which several runs may stand side by side."""

import re

from raydp.logs import figures
from raydp.logs.reader import Reader
from raydp.logs.text import NUMBER, Line

_ENDS = r"(?![\w%]|[.,'’]\d)"  # so that `2,5` and `2.5k` are not read as 2 and 2.5
_DEVICE = r",\s*device='([a-z]+):?(\d*)'"
_ENTRY = re.compile(rf"\b(\w*)loss\s*@\s*(\d+)\s+(?:tensor\()?((?>{NUMBER})){_ENDS}(?:{_DEVICE})?", re.IGNORECASE)


class TensorLineReader(Reader):
    """Reads each entry of a line as a step of a run of its own, which is named after its device."""

    kind, description = "loss", "lines such as LOSS @ 10 tensor(2.3)"
    cues = ("@",)

    def read(self, line: Line) -> bool:
        """Reads the training losses in a line."""
        if "@" not in line.text:
            return False
        entries = [entry for entry in _ENTRY.findall(line.text) if not re.match("(?i)val|eval|test", entry[0])]
        devices_differ = len({entry[3] for entry in entries}) == len(entries)
        for column, (_, step, loss, device, index) in enumerate(entries, 1):
            name = device if devices_differ else f"column {column}"
            self.collector.add(int(step), {figures.LOSS: float(loss)}, source=line.source + index, name=name)
        return bool(entries)
