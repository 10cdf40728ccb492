"""Run by GDB. Stops where `break FUNCTION` does, and after `finish`, and writes what it shows to gdb.json."""

import json
import re

import gdb

Shown = dict[str, str]
records: list[dict[str, object]] = []


def text(value: gdb.Value) -> str:
    kind = value.type.strip_typedefs()
    if kind.code == gdb.TYPE_CODE_FLT:
        return str(float(value))
    if kind.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_BOOL, gdb.TYPE_CODE_CHAR):
        return str(int(value)) if kind.sizeof <= 8 else str(int(value.format_string(format="x"), 16))
    return re.sub(r".*::", "", str(value)).strip('"')


def show(expressions: list[str]) -> Shown:
    shown = {}
    for expression in expressions:
        try:
            shown[expression] = text(gdb.parse_and_eval(expression.replace("retval", "$retval")))
        except (gdb.error, ValueError, KeyboardInterrupt):
            shown[expression] = "<unavailable>"
    return shown


class Return(gdb.FinishBreakpoint):
    def __init__(self, name: str, expressions: list[str]) -> None:
        super().__init__(internal=True)
        self.name, self.expressions = name, expressions

    def stop(self) -> bool:
        if self.return_value is not None:
            gdb.set_convenience_variable("retval", self.return_value)
            records.append({"probe": self.name.split("::")[-1], "phase": "return", "values": show(self.expressions)})
        return False


with open("wanted.json") as file:
    wanted: dict[str, list[list[str]]] = json.load(file)
entries = {gdb.Breakpoint(name): name for name in wanted}
stops: list[gdb.Breakpoint] = []
gdb.events.stop.connect(lambda event: stops.extend(getattr(event, "breakpoints", [])))
# GDB fails its own assertions on some Rust values.
for setting in ("quit no", "corefile no", "backtrace off"):
    gdb.execute(f"maintenance set internal-error {setting}")
gdb.execute("run")
while gdb.selected_inferior().pid:
    for name in [entries[stop] for stop in stops if stop in entries]:
        records.append({"probe": name.split("::")[-1], "phase": "enter", "values": show(wanted[name][0])})
        if gdb.newest_frame().type() == gdb.NORMAL_FRAME:
            Return(name, wanted[name][1])
    stops.clear()
    gdb.execute("continue")
with open("gdb.json", "w") as file:
    json.dump(records, file)
