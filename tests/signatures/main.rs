//! Arguments and results of functions with random signatures, from each compiler at each level of optimisation.
//!
//! The guest reports what each function received and returned. No value that guestflow shows may differ from that,
//! unless GDB reads the same from the debug information, and it must show at least as many as GDB does.

mod model;
mod source;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use libtest_mimic::{Arguments, Completion, Trial};
use serde::Deserialize;
use serde_json::json;

use crate::model::{CALLS, Kind, Language, Leaf, Linkage, Program};

const C_LEVELS: [&str; 6] = ["-O0", "-O1", "-O2", "-O3", "-Os", "-O2 -flto"];
const RUST_LEVELS: [&str; 6] = ["0", "1", "2", "3", "2 -Clto=fat", "2 -Csymbol-mangling-version=v0"];
const SLICE: [&str; 7] = [
    "gcc -m64 -O0",
    "gcc -m64 -O2",
    "gcc -m32 -O2",
    "clang -m64 -O2",
    "clang -m32 -O0",
    "rustc -Copt-level=0",
    "rustc -Copt-level=2",
];

fn main() {
    let c = ["gcc -m64", "gcc -m32", "clang -m64", "clang -m32"]
        .into_iter()
        .flat_map(|it| C_LEVELS.map(|level| format!("{it} {level}")));
    let all = Vec::from_iter(c.chain(RUST_LEVELS.map(|level| format!("rustc -Copt-level={level}"))));
    let tests = vec![
        Trial::ignorable_test("a_slice_of_the_signatures", || Ok(compare(&SLICE.map(String::from), 20))),
        Trial::ignorable_test("all_signatures", move || Ok(compare(&all, 70))).with_ignored_flag(true),
    ];
    libtest_mimic::run(&Arguments::from_args(), tests).exit();
}

/// One program, in a folder of its own.
struct Build {
    compiler: String,
    folder: PathBuf,
    program: Program,
}

#[derive(Deserialize)]
struct Record {
    probe: String,
    phase: String,
    #[serde(default)]
    values: BTreeMap<String, serde_json::Value>,
}

#[derive(Default, Clone, Copy)]
struct Score {
    right: usize,
    wrong: usize,
}

#[track_caller]
fn shell(folder: &Path, command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{command} in {}: {}", folder.display(), String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

fn compare(compilers: &[String], functions: usize) -> Completion {
    let guestflow = env::var("GUESTFLOW_BIN").unwrap_or(env!("CARGO_BIN_EXE_guestflow").into());
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("signatures-{functions}"));
    let _ = fs::remove_dir_all(&root);
    fs::create_dir_all(&root).unwrap();
    let host: serde_json::Value =
        serde_json::from_str(&shell(&root, &format!("'{guestflow}' doctor --json || true"))).unwrap();
    let rig = env::var("GUESTFLOW_RIG").unwrap_or_default();
    let is_able = host["kvm"] == true && host["emulates_ring0"] == false && env::var("GUESTFLOW_NO_KVM").is_err();
    if rig.is_empty() && !is_able {
        return Completion::ignored_with("it needs a KVM that runs SSE in ring 0; scripts/test runs it in a rig");
    }
    let first_seed = env::var("GUESTFLOW_SEED").map_or(0, |seed| seed.parse().unwrap());
    let builds =
        Vec::from_iter(compilers.iter().zip(0..).map(|(compiler, index)| {
            Build::new(compiler, functions, first_seed + index, root.join(index.to_string()))
        }));
    // A rig is slow to start, and to load a program from outside.
    let script = "for each in */; do (cd $each && $0 run guest -c probes.toml --timeout 300s >reported 2>summary) || cat $each/summary >&2; done";
    let copy = format!("g=$(mktemp) && cp '{guestflow}' $g && chmod +x $g && trap 'rm $g' EXIT && sh -c '{script}' $g");
    fs::write(root.join("run"), copy).unwrap();
    shell(&root, &format!("{rig} sh run"));

    let (mut totals, mut mistakes) = ([Score::default(); 2], String::new());
    println!("\n{:<48} {:>6} {:>15} {:>15}", "", "values", "right, wrong", "GDB");
    let mut all_values = 0;
    for build in &builds {
        let (values, scores) = build.judge(&guestflow, &mut mistakes);
        let [ours, gdb] = scores.map(|score| format!("{}, {}", score.right, score.wrong));
        println!("{:<48} {values:>6} {ours:>15} {gdb:>15}", build.compiler);
        totals.iter_mut().zip(scores).for_each(|(total, score)| {
            *total = Score { right: total.right + score.right, wrong: total.wrong + score.wrong }
        });
        all_values += values;
    }
    let [ours, gdb] = totals.map(|score| format!("{}, {}", score.right, score.wrong));
    println!("{:<48} {all_values:>6} {ours:>15} {gdb:>15}", format!("{} signatures", builds.len() * functions));
    assert!(mistakes.is_empty(), "{mistakes}");
    assert!(totals[1].right > all_values / 2, "GDB has hardly run");
    assert!(totals[0].right >= totals[1].right, "GDB shows more");
    Completion::Completed
}

/// A value as [`Kind::shown`] gives it, unless it is unavailable.
fn normalised(value: &serde_json::Value) -> Option<String> {
    let text = value
        .as_str()
        .map(String::from)
        .or(value.as_number().map(ToString::to_string))
        .filter(|text| !text.contains('<'))?;
    let (head, rest) = text.split_once("0x").unwrap_or((&text, ""));
    let (digits, tail) = rest.split_at(rest.find(')').unwrap_or(rest.len()));
    Some(u128::from_str_radix(digits, 16).map_or(text.clone(), |number| format!("{head}{number}{tail}")))
}

/// Whether guestflow and GDB have read the same bits. GDB's floats come widened to 64 bits.
fn are_alike(shown: &[Option<String>; 2]) -> bool {
    let [ours, gdb] = shown.each_ref().map(|text| {
        text.as_ref().filter(|text| text.contains(['.', 'e', 'N', 'n']))?.parse::<f32>().ok().map(f32::to_bits)
    });
    shown[0] == shown[1] || ours.is_some() && ours == gdb
}

impl Build {
    fn new(compiler: &str, functions: usize, seed: u64, folder: PathBuf) -> Self {
        let language = if compiler.starts_with("rustc") {
            Language::Rust
        } else {
            Language::C { is_64: compiler.contains("-m64") }
        };
        let build = Self { compiler: compiler.into(), folder, program: Program::random(language, functions, seed) };
        let write = |name, text: &str| fs::write(build.folder.join(name), text).unwrap();
        fs::create_dir(&build.folder).unwrap();
        write("runtime.c", include_str!("runtime.c"));
        write(
            if language == Language::Rust { "guest.rs" } else { "guest.c" },
            &source::write(&build.program, language),
        );
        let (flags, bits) =
            ("-w -ffreestanding -fno-pie -fno-stack-protector", if compiler.contains("-m32") { 32 } else { 64 });
        shell(&build.folder, &format!("gcc -m{bits} {flags} -c runtime.c"));
        let linker = if compiler.starts_with("clang") { "-fuse-ld=lld" } else { "" };
        shell(
            &build.folder,
            &match language {
                Language::Rust => format!(
                    "{compiler} --edition 2021 -g -Cpanic=abort -Cdebug-assertions=off -Crelocation-model=static \
                 -Clink-args='-nostdlib -static runtime.o' guest.rs"
                ),
                Language::C { .. } => {
                    format!("{compiler} -g {flags} {linker} -nostdlib -static -no-pie guest.c runtime.o -o guest")
                }
            },
        );
        let (mut probes, mut wanted) = (String::new(), BTreeMap::new());
        for (index, function) in build.program.functions.iter().enumerate() {
            let at = if language == Language::Rust && function.linkage != Linkage::External {
                format!("guest::f{index}")
            } else {
                format!("f{index}")
            };
            let [entry, exit] =
                build.leaves(index).map(|leaves| Vec::from_iter(leaves.into_iter().map(|(path, _)| path)));
            writeln!(probes, "[[probe]]\nname = 'f{index}'\nat = '{at}'\nwhen = 'call'\ncapture = {entry:?}\ncapture_return = {exit:?}").unwrap();
            let place = if language == Language::Rust { format!("guest::f{index}") } else { at };
            wanted.insert(place, [entry, exit]);
        }
        write("probes.toml", &probes);
        write("wanted.json", &json!(wanted).to_string());
        write("watch.py", include_str!("watch.py"));
        shell(&build.folder, "gdb -nx -batch -x watch.py guest");
        build
    }

    /// The expressions for a function's entry, and those for its return.
    fn leaves(&self, function: usize) -> [Vec<(String, &Leaf)>; 2] {
        let function = &self.program.functions[function];
        let names = Vec::from_iter((0..function.parameters.len()).map(|index| format!("p{index}")));
        let parameters = function.parameters.iter().zip(&names).flat_map(|(value, name)| value.paths(name));
        let is_compared = |(_, leaf): &(String, &Leaf)| !matches!(leaf.kind, Kind::LongDouble | Kind::Vector);
        [
            parameters.filter(is_compared).collect(),
            function.result.iter().flat_map(|value| value.paths("retval")).filter(is_compared).collect(),
        ]
    }

    /// Asserts that the guest saw the numbers of the table, so that those can stand for what it did not look at.
    fn check_reports(&self) {
        let mut expected = String::new();
        for (index, function) in self.program.functions.iter().enumerate() {
            for call in 0..CALLS {
                writeln!(expected, "{:x} {index:x}", u32::MAX).unwrap();
                for (_, leaf) in
                    function.parameters.iter().chain(&function.result).flat_map(|value| value.read_paths(""))
                {
                    writeln!(expected, "{:x} {:x}", leaf.id, leaf.kind.reported(self.program.numbers[leaf.id + call]))
                        .unwrap();
                }
            }
        }
        let [reported, summary] =
            ["reported", "summary"].map(|name| fs::read_to_string(self.folder.join(name)).unwrap());
        assert!(
            reported == expected,
            "{}: the guest in {} reports other values\n{summary}",
            self.compiler,
            self.folder.display()
        );
    }

    /// How many values there are, and how guestflow and GDB have done. What guestflow got wrong is added to `mistakes`.
    fn judge(&self, guestflow: &str, mistakes: &mut String) -> (usize, [Score; 2]) {
        self.check_reports();
        let ours = shell(&self.folder, &format!("'{guestflow}' report trace.gflow --format jsonl"));
        let ours = Vec::from_iter(ours.lines().map(|line| serde_json::from_str::<Record>(line).unwrap()));
        let gdb: Vec<Record> = serde_json::from_slice(&fs::read(self.folder.join("gdb.json")).unwrap()).unwrap();
        let (mut values, mut scores) = (0, [Score::default(); 2]);
        for index in 0..self.program.functions.len() {
            let mut complain = |what: String| {
                writeln!(mistakes, "{} ({}): f{index}: {what}", self.compiler, self.folder.display()).unwrap()
            };
            let read = self.program.functions[index].parameters.iter().flat_map(|value| value.read_paths(""));
            let read = Vec::from_iter(read.map(|(_, leaf)| leaf.id));
            let is_read = |leaf: &Leaf| read.contains(&leaf.id);
            for (phase, leaves) in ["enter", "return"].into_iter().zip(self.leaves(index)) {
                let records = [&ours, &gdb].map(|all| {
                    Vec::from_iter(all.iter().filter(|it| it.probe == format!("f{index}") && it.phase == phase))
                });
                let is_inlined = self.program.functions[index].linkage == Linkage::Inline;
                if records[0].len() != CALLS && !(is_inlined && phase == "return") {
                    complain(format!("{} records of its {phase}", records[0].len()));
                }
                for ((path, leaf), call) in leaves.iter().flat_map(|leaf| (0..CALLS).map(move |call| (leaf, call))) {
                    let expected = leaf.kind.shown(self.program.numbers[leaf.id + call]);
                    let shown = records.each_ref().map(|records| normalised(records.get(call)?.values.get(path)?));
                    for (score, shown) in scores.iter_mut().zip(&shown).filter(|(_, shown)| shown.is_some()) {
                        *if *shown == expected { &mut score.right } else { &mut score.wrong } += 1;
                    }
                    // A caller may leave garbage where the debug information has an argument that is never read.
                    let is_garbage = phase == "enter" && !is_read(leaf) && shown[1].is_some() && shown[1] != expected;
                    if shown[0].is_some() && shown[0] != expected && !are_alike(&shown) && !is_garbage {
                        complain(format!("{path} is {expected:?} in call {call}; guestflow and GDB show {shown:?}"));
                    } else if shown[0] != expected && env::var_os("GUESTFLOW_VERBOSE").is_some() {
                        println!(
                            "{}: f{index}: {path} is {expected:?} in call {call}; guestflow and GDB show {shown:?}",
                            self.compiler
                        );
                    }
                    values += 1;
                }
            }
        }
        (values, scores)
    }
}
