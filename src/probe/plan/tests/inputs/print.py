# For GDB: at each of ADDRESSES, prints each of EXPRESSIONS as one line of `path=value`s.
import gdb


def leaves(path, value):
    kind = value.type.strip_typedefs()
    if kind.code in (gdb.TYPE_CODE_STRUCT, gdb.TYPE_CODE_UNION):
        fields = [field for field in kind.fields() if hasattr(field, "bitpos")]
        is_enum = any(field.artificial for field in fields)
        for field in (field for field in fields if not field.artificial):
            inner, is_named = value[field], field.name and not field.is_base_class
            names = [part.name for part in inner.type.fields()] if is_enum else None
            if names == []:
                yield f"{path}={field.name}"
            else:
                yield from leaves(f"{path}.{field.name}" if is_named else path, inner["__0"] if names == ["__0"] else inner)
    elif value.is_optimized_out:
        yield f"{path}=<unavailable>"
    elif kind.code in (gdb.TYPE_CODE_ARRAY, gdb.TYPE_CODE_PTR) and kind.target().unqualified().name == "char":
        is_followed = kind.code == gdb.TYPE_CODE_ARRAY or not path
        yield f"{path}={value.string() if is_followed else int(value)}"
    elif kind.code == gdb.TYPE_CODE_ARRAY:
        for index in range(kind.range()[1] + 1):
            yield from leaves(f"{path}[{index}]", value[index])
    elif kind.code == gdb.TYPE_CODE_ENUM:
        yield f"{path}={str(value).split('::')[-1]}"
    else:
        yield f"{path}={float(value) if kind.code == gdb.TYPE_CODE_FLT else int(value)}"


for address in ADDRESSES:
    gdb.Breakpoint(f"*{address}")
gdb.execute("run")
while gdb.selected_inferior().pid:
    for expression in EXPRESSIONS:
        try:
            print("@", *sorted(leaves("", gdb.parse_and_eval(expression))))
        except gdb.error as error:
            print("@", "=<unavailable>" if "optimized out" in str(error) else error)
    gdb.execute("continue")
