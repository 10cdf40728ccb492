//! Globals, locals and types by name, beside what GDB reads from the same program at the same instruction.

use super::super::scope::SiteScope;
use super::super::stage::Stage;
use super::{Built, Input, build};
use crate::config::{Guest, Probe, When};
use crate::expr::{self, Expr, Space};
use crate::fields::Decoded;
use crate::symbols::tests::stepper::Stepper;
use crate::symbols::{Program, Site};
use crate::value::Value;

const C: [(&str, &str); 2] = [
    ("guest.c", include_str!("inputs/variables.c")),
    (
        "net.c",
        "static int count = 70; struct link { char pad; long next; } own; KEEP int other(void) { return ++count; }",
    ),
];

fn marked_line((name, source): (&str, &str)) -> String {
    format!("{name}:{}", 1 + source.lines().position(|line| line.contains("/* here */")).unwrap())
}

/// As inputs/print.py prints it.
fn flattened(value: &Decoded) -> String {
    let mut leaves = Vec::new();
    value.leaves("", &mut |path, value, _| match value {
        Value::Unsigned(number) => leaves.push(format!("{path}={number}")),
        other => leaves.push(format!("{path}={other}")),
    });
    leaves.sort();
    leaves.join(" ")
}

/// Each expression is the same for both, or else is `ours => GDB's`. Returns those that were ever unavailable.
fn compare_with_gdb<'a>(compiler: &str, files: &[(&str, &str)], expressions: &[&'a str]) -> Vec<&'a str> {
    let built = build(compiler, files);
    let (ours, theirs): (Vec<_>, Vec<_>) =
        expressions.iter().map(|it| it.split_once(" => ").unwrap_or((it, it))).unzip();
    let plan = built.plan(Probe::at(marked_line(files[0])).capture(ours.clone()));
    let points = plan.unwrap_or_else(|error| panic!("{compiler}: {error}")).points;
    let addresses = Vec::from_iter(points.iter().map(|point| point.addr.0));
    built.shop.write(
        "print.py",
        format!("ADDRESSES, EXPRESSIONS = {addresses:?}, {theirs:?}\n") + include_str!("inputs/print.py"),
    );
    let output = built.shop.run("gdb -nx -batch -iex 'set auto-load off' -x print.py guest 2>&1");
    let mut expected = output.lines().filter_map(|line| line.strip_prefix("@ "));

    let (mut process, mut missing, mut hits) = (Stepper::start(&built.shop.path("guest")), Vec::new(), 0);
    while process.step() {
        let Some(point) = points.iter().find(|point| point.addr == process.cpu().pc()) else { continue };
        for (capture, text) in point.captures.values.iter().zip(&ours) {
            let value = capture.compiled.expr.evaluate(&process).unwrap_or_else(Value::Fault);
            let decoded = capture.compiled.layout.as_ref().and_then(|layout| layout.decode(&value, &|_| None));
            let found = flattened(&decoded.unwrap_or(Decoded::Value(value)));
            let expected = expected.next().unwrap_or_else(|| panic!("{compiler}: {output}"));
            // A struct that lacks a part is unavailable as a whole.
            if found == "=<unavailable>" && expected.contains("<unavailable>") {
                missing.extend((!missing.contains(text)).then_some(*text));
            } else {
                assert_eq!(found, expected, "{text} by {compiler}");
            }
        }
        hits += 1;
    }
    assert!(hits >= 2 && expected.next().is_none(), "{compiler}: {hits} hits; {output}");
    missing
}

#[test]
fn c_agrees_with_gdb() {
    let expressions = [
        "*ticks => ticks",
        "ticks => &ticks",
        "*ptable => ptable",
        "ptable.proc[2].name",
        "ptable.proc[i].state",
        "ptable.proc[*ticks % 3].delta => ptable.proc[ticks % 3].delta",
        "&ptable.proc[1].link",
        "cur->pid",
        "cur->title",
        "cur[0].half",
        "**cur => *cur",
        "*cur->link.next",
        "*grid => grid",
        "grid[1][2]",
        "*count => count",
        "*`net.c::count` => 'net.c'::count",
        "*calls => calls",
        "split.high",
        "*split => split",
        "*limit => limit",
        "total",
        "rounds",
        "*p",
        "pair",
        "pair.b",
        "dead",
        "var(ch) => ch",
        "((struct proc *)ptable.proc)->load",
        "*(const unsigned short *)&p->whole",
        "(pid_t)-total",
        "(enum state)(i * 3 & 0)",
        "(signed char)(total * 2)",
        "(double)total / 8",
        "(total) - 1",
        "sizeof(struct proc)",
        "sizeof(ptable) + sizeof(pid_t) + sizeof(long) + sizeof(struct link *) + sizeof(p->name) + sizeof(pair)",
        "offsetof(struct proc, half[1]) => (long)&((struct proc *)0)->half[1]",
        "container_of(link, struct proc, link)->name => ((struct proc *)((char *)link - (long)&((struct proc *)0)->link))->name",
    ];
    for compiler in ["gcc -O0", "clang -O0"] {
        assert_eq!(compare_with_gdb(compiler, &C, &expressions), [""; 0]);
    }
    for compiler in ["gcc -O2", "clang -O2"] {
        let missing = compare_with_gdb(compiler, &C, &expressions);
        assert!((1..expressions.len() / 4).contains(&missing.len()), "{compiler}: {missing:?}");
    }
}

#[test]
fn cxx_agrees_with_gdb() {
    let expressions = [
        "*kern::tasks => kern::tasks",
        "kern::tasks[1].box.items[1]",
        "kern::current->mode",
        "*kern::Task::made => kern::Task::made",
        "*this",
        "this->id",
        "other.id",
        "sum",
        "i",
        "both",
        "((kern::Task *)kern::tasks)[1].id",
        "sizeof(Task) + sizeof(`kern::Box<int>`) => sizeof(kern::Task) + sizeof(kern::Box<int>)",
    ];
    let files = [("guest.cc", include_str!("inputs/variables.cc"))];
    for compiler in ["g++ -O0", "g++ -O2", "clang++ -O0", "clang++ -O2"] {
        let missing = compare_with_gdb(&format!("{compiler} -std=c++17 -fno-exceptions"), &files, &expressions);
        assert!(missing.len() <= if compiler.ends_with("-O2") { 3 } else { 0 }, "{compiler}: {missing:?}");
    }
}

#[test]
fn rust_agrees_with_gdb() {
    let expressions = [
        "*kern::TASKS => kern::TASKS",
        "kern::TASKS[1].times[0]",
        "kern::TASKS[0].state",
        "*kern::TICKS => kern::TICKS",
        "*task",
        "task.id",
        "total",
        "round",
        "rounds",
        "pair",
        "sizeof(kern::Task)",
    ];
    let files = [("guest.rs", include_str!("inputs/variables.rs"))];
    assert_eq!(compare_with_gdb("rustc -Copt-level=0", &files, &expressions), [""; 0]);
    let missing = compare_with_gdb("rustc -Copt-level=2", &files, &expressions);
    assert!(missing.len() <= 3, "{missing:?}");
}

#[test]
fn a_local_follows_its_instruction() {
    let source = r#"KEEP long work(long n) {
            long x = n;
            __asm__ volatile(".globl step\nstep: incq %0" : HOME(x));
            sink = x;
            return x * 3;
        }
        void run(void) { sink = work(HIDE(4)); }"#;
    for compiler in [r#"gcc -O0 -DHOME='"+m"'"#, r#"gcc -O2 -DHOME='"+r"'"#] {
        let built = build(compiler, &[("guest.c", source)]);
        let plan = built.plan(Probe::at("step").when(When::Both).capture(["x"])).unwrap();
        let (mut process, mut seen) = (Stepper::start(&built.shop.path("guest")), Vec::new());
        while process.cpu().pc() != built.shop.nm("step") {
            assert!(process.step());
        }
        for _ in 0..3 {
            seen.push(plan.points[0].captures.values[0].compiled.expr.evaluate(&process).ok());
            process.step();
        }
        assert_eq!(seen, [Some(Value::Signed(4)), Some(Value::Signed(5)), None], "{compiler}");
    }
}

fn captured(built: &Built, text: &str) -> crate::Result<Expr<Input>> {
    let plan = built.plan(Probe::at(marked_line(C[0])).capture([text]))?;
    Ok(plan.points[0].captures.values[0].compiled.expr.clone())
}

#[test]
fn a_member_costs_no_more_than_its_loads_by_hand() {
    let built = build("gcc -O0", &C);
    for (text, by_hand) in [("ptable.proc[2].link.next", "u64[0]"), ("*ticks", "u64[0]"), ("cur->pid", "i32[u64[0]]")] {
        assert!(captured(&built, text).unwrap().size() <= captured(&built, by_hand).unwrap().size(), "{text}");
    }
}

#[test]
fn mistakes_name_the_nearest_or_the_fix() {
    let built = build("gcc -O0", &C);
    for (text, words) in [
        ("ptable.proc[0].nmae", &["`struct proc` has no member `nmae`", "did you mean `name`"][..]),
        ("(struct porc *)rdi", &["unknown type `struct porc`", "did you mean `proc`"]),
        ("(pid_y)rdi", &["did you mean `pid_t`"]),
        ("offsetof(struct proc, lnik)", &["did you mean `link`"]),
        ("offsetof(struct proc, link.next->next)", &["no fixed offset"]),
        ("(struct proc)rdi", &["*(struct proc *)rdi"]),
        ("grid[ticks]", &["write `*ticks`"]),
        ("&cur->nice", &["bit field"]),
        ("*_start", &["no known type", "u64[_start]"]),
        ("tabel.count", &["unknown name `tabel`", "`ptable`"]),
        ("this_cpu(ticks)", &["only Linux"]),
        ("curtask->pid", &["only in a Linux kernel"]),
    ] {
        let message = captured(&built, text).unwrap_err().to_string();
        assert!(words.iter().all(|word| message.contains(word)) && message.ends_with('^'), "{message}");
    }
    // Two files have a `struct link` of their own.
    built.expect(Probe::at("other").capture(["n=sizeof(struct link)"]), &["n=16"; 3], &[]);
    built.expect(Probe::at("work").capture(["n=sizeof(struct link)"]), &["n=8"], &[]);
    let ambiguity = built.plan(Probe::at("_start").capture(["sizeof(struct link)"])).err().unwrap().to_string();
    assert!(ambiguity.contains("2 different types"), "{ambiguity}");
}

fn nowhere_in<'a>(program: &'a Program, site: &'a Site) -> SiteScope<'a> {
    SiteScope::new(program, site, None, Stage::Instruction, When::Before)
}

#[test]
fn places_have_the_address_and_size_that_gdb_gives() {
    let built = build("gcc -O0", &C);
    let (program, site) = (built.shop.load(), Site::new(built.shop.nm("_start")));
    let (scope, process) = (nowhere_in(&program, &site), Stepper::start(&built.shop.path("guest")));
    for (text, same) in [
        ("ptable.proc[1].state", "ptable.proc[1].state"),
        ("ticks", "ticks"),
        ("*ticks", "ticks"),
        ("cur->name", "cur->name"),
        ("i16[grid + 2]", "grid[0][1]"),
        ("bytes(grid, 2 * 3)", "grid[0]"),
    ] {
        let place = expr::compile_place(text, &scope).unwrap();
        let addr = place.address.evaluate(&process).unwrap().as_u64().unwrap();
        let expected =
            built.shop.run(&format!(r#"gdb -nx -batch -ex 'printf "%lu %lu", &{same}, sizeof({same})' guest"#));
        assert_eq!((format!("{addr} {}", place.size), place.space), (expected, Space::Virtual), "{text}");
        assert_eq!(place.ty.is_none(), text.starts_with("bytes"));
    }
    for text in ["rax", "1 + 2", "bytes(grid, rax)", "bytes(grid, 0)"] {
        assert!(expr::compile_place(text, &scope).is_err(), "{text}");
    }
}

#[test]
#[ignore = "needs kernels from guest-tests/linux/build in the folder GUESTFLOW_LINUX"]
fn linux_names_compile_by_the_kernels_btf() {
    let folder = std::path::PathBuf::from(std::env::var_os("GUESTFLOW_LINUX").expect("GUESTFLOW_LINUX is not set"));
    let kernel = std::sync::Arc::new(Program::load(&Guest::new(folder.join("cloud/vmlinuz"))).unwrap());
    let module = Program::load_module(&folder.join("cloud/modules/dummy.ko")).unwrap().place_anywhere(&kernel).unwrap();
    for (program, function) in [(&*kernel, "do_sys_openat2"), (&module, "dummy_setup")] {
        let site = Site::new(program.address(function).unwrap());
        let compile = |text| expr::compile(text, &nowhere_in(program, &site)).map_err(|mistake| mistake.message);
        for (text, type_name) in [
            ("curtask->pid", "pid_t"),
            ("curtask->real_parent->comm", "char[16]"),
            ("this_cpu(runqueues).curr", "struct task_struct *"),
            ("per_cpu(runqueues, 1).cpu", "int"),
            ("container_of(curtask->tasks.next, struct task_struct, tasks)", "struct task_struct *"),
            ("((struct task_struct *)init_task)->se.vruntime", "u64"),
        ] {
            assert_eq!(compile(text).map(|it| it.type_name), Ok(Some(type_name.into())), "{text}");
        }
        for (text, words) in [
            ("curtask->pdi", "did you mean `pid`"),
            ("(struct task_strcut *)rdi", "did you mean `task_struct`"),
            ("runqueues.curr", "write `this_cpu(runqueues)`"),
            ("this_cpu(jiffies)", "not a per-CPU variable"),
        ] {
            assert!(compile(text).is_err_and(|message| message.contains(words)), "{text}");
        }
        let size = kernel.struct_size("task_struct").unwrap() as usize;
        let task = compile("*curtask").unwrap().layout.unwrap().decode(&vec![0; size].into(), &|_| None).unwrap();
        assert!(task.to_string().contains(r#", comm="", "#), "{task}");
    }
}
