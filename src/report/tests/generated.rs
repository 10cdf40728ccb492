//! A recording of a random run, together with what a reader should find in it.

use std::collections::BTreeMap;

use super::block;
use crate::addr::VirtAddr;
use crate::recording::fixture::Fixture;
use crate::recording::{Detail, FieldId, FunctionGraph, Header, Phase, Recording, Row, Task};
use crate::value::{FaultKind, Value};

/// It would run a script, end a string, or start a new frame or line, wherever it was not kept as text.
pub const MARKUP: &str = "</script><img src=x onerror=\"document.title='owned'\"><!-- ]]> &amp; a;b";
pub const FUNCTIONS: [&str; 4] = ["parse", "read", "Map<K, V>::get", MARKUP];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    pub start: u64,
    pub duration: u64,
    /// From the outermost call to this one.
    pub path: Vec<&'static str>,
    pub self_ns: u64,
    pub size: u64,
    pub vcpu: u32,
}

#[derive(Default)]
pub struct Expected {
    pub records: u64,
    pub calls: Vec<Call>,
    /// How many `before` records there are, each with `who` set to [`MARKUP`] and a fault in `slot`.
    pub hits: u64,
    pub ranges: u64,
    /// By path.
    pub samples: BTreeMap<Vec<&'static str>, u64>,
}

struct Generator {
    fixture: Fixture,
    random: fastrand::Rng,
    expected: Expected,
    now: u64,
    /// Of the present top-level call.
    vcpu: u32,
    has_tasks: bool,
    calls: Vec<[Row; 2]>,
    /// A hit, a sample and a marker.
    others: [Row; 3],
    fields: [FieldId; 8],
}

/// At least `records` records of calls, hits, samples and ranges on two vCPUs. With tasks, vCPU 1 runs `worker 7/8`.
pub fn recording(seed: u64, records: u64, has_tasks: bool) -> (Recording, Expected) {
    let mut fixture =
        Fixture::new(Header { started_unix_ns: 1_709_210_096_000_000_000 + seed, cpus: 2, ..Header::default() });
    let probe = fixture.probe("calls");
    let calls = Vec::from_iter((1..).zip(FUNCTIONS).map(|(number, name)| {
        [Phase::Enter, Phase::Return].map(|phase| fixture.site(probe, number << 8, name, phase))
    }));
    let others =
        [(MARKUP, Phase::Before), ("sample", Phase::Sample), ("marker", Phase::Marker)].map(|(name, phase)| {
            let probe = fixture.probe(name);
            fixture.site(probe, 0xffff_ffff_8100_0000, "store", phase)
        });
    let start = calls[3][0].addr;
    let blocks = vec![block(start, MARKUP, None, &[None])];
    fixture.graph(FunctionGraph { name: MARKUP.into(), entry: start, blocks });
    let fields = ["size", "retval", "who", "head", "slot", "ADDR", "op", "text"].map(|name| fixture.field(name));
    let (random, expected) = (fastrand::Rng::with_seed(seed), Expected::default());
    let mut generator = Generator { fixture, random, expected, now: 0, vcpu: 0, has_tasks, calls, others, fields };
    while generator.expected.records < records {
        generator.vcpu = generator.random.u32(0..2);
        generator.call(&[], None);
    }
    generator.expected.calls.sort();
    (generator.fixture.finish(), generator.expected)
}

impl Generator {
    fn add(&mut self, row: Row, values: Vec<(FieldId, Value)>, mut details: Vec<Detail>) {
        let task = Task { pid: 7, tid: 8, comm: "worker".into() };
        details.extend((self.has_tasks && self.vcpu == 1).then_some(Detail::Task(task)));
        self.fixture.row(self.now, Row { vcpu: self.vcpu, values, details, ..row });
        self.expected.records += 1;
    }

    fn wait(&mut self) -> u64 {
        self.now += self.random.u64(1..5000);
        self.now
    }

    /// Returns its duration.
    fn call(&mut self, around: &[usize], parent: Option<u64>) -> u64 {
        let [size_field, retval, who, head, slot, addr, op, text] = self.fields;
        let (function, size, id) = (self.random.usize(..4), self.random.u64(..4096), self.expected.records + 1);
        let (stack, start, mut children_ns) = ([around, &[function]].concat(), self.wait(), 0);
        let path = Vec::from_iter(stack.iter().map(|function| FUNCTIONS[*function]));
        let ([enter, leave], [hit, sample, marker]) = (self.calls[function].clone(), self.others.clone());
        let mut details = Vec::from_iter([Detail::Id(id)].into_iter().chain(parent.map(Detail::Parent)));
        self.add(enter, vec![(size_field, size.into())], details.clone());
        let frames = stack.iter().rev().map(|function| (self.calls[*function][0].addr, self.calls[*function][0].place));
        let frames: Vec<(VirtAddr, _)> = frames.collect();
        for _ in 0..self.random.u32(..4) {
            self.wait();
            match self.random.u32(..6) {
                0 => {
                    let values = [(who, MARKUP.into()), (head, b"\0\xffA".to_vec().into()), (addr, 0.5.into())];
                    let (fault, stack) = ((slot, FaultKind::NotMapped.at(8).into()), self.fixture.stack(&frames));
                    self.add(hit.clone(), values.into_iter().chain([fault]).collect(), vec![stack]);
                    self.expected.hits += 1;
                }
                1 => {
                    let stack = self.fixture.stack(&frames);
                    self.add(sample.clone(), Vec::new(), vec![stack]);
                    *self.expected.samples.entry(path.clone()).or_default() += 1;
                }
                2 => {
                    for operation in ["push", "pop"] {
                        self.wait();
                        self.add(marker.clone(), vec![(op, operation.into()), (text, "boot".into())], Vec::new());
                    }
                    self.expected.ranges += 1;
                }
                _ if stack.len() < 6 => children_ns += self.call(&stack, Some(id)),
                _ => {}
            }
        }
        let duration = self.wait() - start;
        details.push(Detail::Duration(duration));
        let result = if function == 0 { Value::Signed(-1) } else { Value::Unsigned(u64::MAX) };
        self.add(leave, vec![(retval, result)], details);
        let self_ns = duration - children_ns;
        self.expected.calls.push(Call { start, duration, path, self_ns, size, vcpu: self.vcpu });
        duration
    }
}
