//! Plans for programs that real compilers have built, carried out by stepping those programs on this machine.

mod debug_files;
mod lines;
mod names;
mod values;
mod variables;

use std::sync::Arc;

use super::{Input, JumpAnalysis, Point, ProbePlan, Role, plan};
use crate::addr::VirtAddr;
use crate::config::{Config, Module, Probe};
use crate::error::Result;
use crate::expr::{Env, Space};
use crate::symbols::tests::Workshop;
use crate::symbols::tests::stepper::Stepper;
use crate::symbols::{Operand, Program};
use crate::value::{Fault, FaultKind, Value};

const PRELUDE: &str = r#"
    #ifdef __clang__
    #define KEEP __attribute__((noinline))
    #else
    #define KEEP __attribute__((noipa))
    #endif
    #define LOCAL static __attribute__((noinline))
    #define INLINE static inline __attribute__((always_inline))
    #define HIDE(x) ({ __typeof__(x + 0) hidden = (x); __asm__ volatile("" : "+r"(hidden)); hidden; })
    extern volatile long sink;
"#;
const START: &str = r#"
    volatile long sink;
    void rust_eh_personality(void) {}
    __asm__(".text\n.globl _start\n_start: call run\nmov $60, %eax\nxor %edi, %edi\nsyscall");
"#;
const OPTIMISING: [&str; 6] =
    ["gcc -O1", "gcc -O2", "gcc -O3", "gcc -O2 -flto", "clang -O2", "clang -O3 -flto -fuse-ld=lld"];
const PLAIN: [&str; 2] = ["gcc -O0", "clang -O0"];

/// A program whose `run` is in the first of `files`, each a name and a text.
struct Built {
    shop: Workshop,
    compiler: String,
}

/// What a probe has made of a run.
#[derive(Debug)]
struct Traced {
    /// For each hit before an instruction or at an entry, its values as `a=1,b=2`.
    hits: Vec<String>,
    /// The name that each is shown by.
    functions: Vec<String>,
    notes: String,
}

fn build(compiler: &str, files: &[(&str, &str)]) -> Built {
    let shop = Workshop::new();
    files.iter().for_each(|(name, text)| shop.write(name, text));
    shop.write("prelude.h", PRELUDE);
    shop.write("start.c", START);
    let names = Vec::from_iter(files.iter().map(|(name, _)| *name)).join(" ");
    shop.run("gcc -fno-pie -c start.c");
    shop.run(&match compiler.starts_with("rustc") {
        true => format!("{compiler} -g -Cpanic=abort -Cdebug-assertions=off -Crelocation-model=static -Clink-args='-nostdlib -static start.o' -o guest {names}"),
        false => format!("{} -g {compiler_flags} -w -include prelude.h -nostdlib -static -fno-pie -no-pie -fno-stack-protector -o guest {names} start.o",
            compiler.split(' ').next().unwrap(), compiler_flags = compiler.split_once(' ').map_or("", |(_, flags)| flags)),
    });
    Built { shop, compiler: compiler.into() }
}

impl Built {
    fn plan(&self, probe: Probe) -> Result<ProbePlan> {
        let mut config = Config::new(self.shop.guest());
        config.modules = vec![Module::new("test").probe(probe)];
        let program = Arc::new(Program::load(&config.guest)?);
        Ok(plan(&config, &JumpAnalysis::new(&config, &program).into())?.remove(0).probes.remove(0))
    }

    #[track_caller]
    fn trace(&self, probe: Probe) -> Traced {
        let plan = self.plan(probe).unwrap_or_else(|error| panic!("{}: {error}", self.compiler));
        let points = Vec::from_iter(
            plan.points.iter().filter(|point| matches!(point.role, Role::Instruction | Role::Entry(_) | Role::Copy)),
        );
        let mut traced = Traced { hits: Vec::new(), functions: Vec::new(), notes: plan.notes.join("\n") };
        let (mut process, mut previous) = (Stepper::start(&self.shop.path("guest")), VirtAddr(0));
        loop {
            let pc = process.cpu().pc();
            let is_hit = |point: &&&Point| point.addr == pc && (!point.is_on_edge || point.stop == previous);
            for point in points
                .iter()
                .filter(is_hit)
                .filter(|point| point.captures.condition.iter().all(|it| it.holds(&process) == Ok(true)))
            {
                let shown =
                    point.captures.values.iter().map(|capture| match capture.compiled.expr.evaluate(&process) {
                        Ok(Value::Unsigned(number)) => format!("{}={number}", capture.name),
                        other => format!("{}={}", capture.name, other.unwrap_or_else(Value::Fault)),
                    });
                traced.hits.push(Vec::from_iter(shown).join(","));
                traced.functions.push(point.function.as_deref().unwrap_or_default().into());
            }
            if !process.step() {
                return traced;
            }
            previous = pc;
        }
    }

    /// Asserts the hits, of which any value whose name is in `may_lack` may be unavailable instead.
    #[track_caller]
    fn expect(&self, probe: Probe, expected: &[&str], may_lack: &[&str]) -> Traced {
        let traced = self.trace(probe);
        let is_as = |(found, expected): (&str, &str)| {
            found == expected
                || found
                    .strip_suffix("=<unavailable>")
                    .is_some_and(|name| may_lack.contains(&name) && expected.starts_with(name))
        };
        let is_right = |(found, expected): (&String, &&str)| {
            found.split(',').count() == expected.split(',').count()
                && found.split(',').zip(expected.split(',')).all(is_as)
        };
        assert!(
            traced.hits.len() == expected.len() && traced.hits.iter().zip(expected).all(is_right),
            "{}: {traced:?} is not {expected:?}",
            self.compiler
        );
        traced
    }
}

impl Env<Input> for Stepper {
    const LENIENT: bool = false;

    fn input(&self, input: &Input) -> Result<Value, Fault> {
        let (Input::Register(register) | Input::AtEntry(register)) = *input else {
            return Err(FaultKind::Unavailable.into());
        };
        Env::input(self, &Operand::Register(register))
    }

    fn read(&self, space: Space, addr: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        Env::<Operand>::read(self, space, addr, bytes)
    }
}
