//! A finished run and its recording.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Deref;

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use super::{MECHANISM, Output, Process, guestflow};

/// A JSON number, or a string of hex digits after `0x`.
#[track_caller]
pub fn number(value: &Value) -> u64 {
    let hex = || u64::from_str_radix(value.as_str()?.strip_prefix("0x")?, 16).ok();
    value.as_u64().or_else(hex).unwrap_or_else(|| panic!("{value} is not a number"))
}

/// One line of `report --format jsonl`.
#[derive(Debug, Deserialize, PartialEq)]
pub struct Record {
    pub seq: u64,
    pub time_ns: u64,
    pub vcpu: u64,
    pub module: String,
    pub probe: String,
    pub phase: String,
    #[serde(deserialize_with = "address")]
    pub addr: u64,
    pub symbol: Option<String>,
    pub id: Option<u64>,
    #[serde(default)]
    pub values: Value,
}

fn address<'de, D: serde::Deserializer<'de>>(json: D) -> Result<u64, D::Error> {
    Value::deserialize(json).map(|value| number(&value))
}

impl Record {
    /// A captured unsigned integer.
    #[track_caller]
    pub fn int(&self, name: &str) -> u64 {
        assert!(self.values[name].is_string(), "no number `{name}` in {self:?}");
        number(&self.values[name])
    }
}

/// Takes the line with each probe's hits, and the runs of stubs, out of a run's log.
fn take_counts(stderr: &mut String) -> Option<(Vec<u64>, u64)> {
    let line = stderr.split_inclusive('\n').find(|line| line.contains("hits of each probe: "))?.to_owned();
    *stderr = stderr.replace(&line, "");
    let (hits, runs) = line.split_once("hits of each probe: ")?.1.split_once("; runs of stubs: ")?;
    Some((serde_json::from_str(hits).unwrap(), runs.trim().parse().unwrap()))
}

pub struct Run {
    output: Output,
    /// Holds `trace.gflow`.
    pub folder: TempDir,
    /// What `info --json` says.
    pub info: Value,
    /// How often a jump's stub logged or counted a hit, unless the run could not say.
    pub stub_runs: Option<u64>,
    records: OnceCell<Vec<Record>>,
    whole_records: OnceCell<Vec<Value>>,
}

impl Deref for Run {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.output
    }
}

impl Run {
    /// Waits for the end, and asserts that the recording opens and accounts for every hit that the vCPUs counted.
    #[track_caller]
    pub fn finish(process: Process, folder: TempDir) -> Self {
        let mut output = process.finish();
        let counted = take_counts(&mut output.stderr);
        let (stub_runs, records, whole_records) = (counted.as_ref().map(|it| it.1), OnceCell::new(), OnceCell::new());
        let mut run = Self { output, folder, info: Value::Null, stub_runs, records, whole_records };
        run.info = serde_json::from_str(&run.ask(&["info", "trace.gflow", "--json"])).unwrap();
        let fates = |probe: &Value| ["recorded", "filtered", "evicted"].map(|fate| number(&probe[fate])).iter().sum();
        match counted {
            Some((hits, _)) => {
                assert_eq!(Vec::<u64>::from_iter(run.probes().iter().map(fates)), hits, "{}", run.output)
            }
            // It was killed or could not write, or the test has taken its standard error.
            None => assert!(run.info["complete"] == false || run.stderr.is_empty(), "no counts: {}", run.output),
        }
        run
    }

    /// Asserts that jumps ran if this is a `by_auto` test, and that none did if it is `by_trap`.
    #[track_caller]
    pub fn by_its_mechanism(self) -> Self {
        assert_eq!(
            self.stub_runs.map(|runs| runs > 0),
            MECHANISM.get().map(|it| it == "auto"),
            "{}",
            self.info["probes"]
        );
        self
    }

    /// The output of another guestflow command in the run's folder, which must succeed.
    #[track_caller]
    pub fn ask(&self, args: &[&str]) -> String {
        let answer = Process::start(guestflow().current_dir(&self.folder).args(args)).finish();
        assert_eq!(answer.code, 0, "{args:?}: {answer}\nafter a run with {}", self.output);
        answer.stdout
    }

    /// Asserts how the run ended, and that its recording is complete.
    #[track_caller]
    pub fn assert_end(&self, reason: &str, code: i32) {
        assert_eq!((self.info["end"]["reason"].as_str(), self.code), (Some(reason), code), "{}", self.output);
        assert_eq!(self.info["end"]["code"], code);
        assert_eq!(self.info["complete"], true);
    }

    /// The number that the guest printed as `name=0x..`.
    #[track_caller]
    pub fn said(&self, name: &str) -> u64 {
        let value = self.stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        assert!(value.is_some(), "the guest did not print `{name}`: {}", self.output);
        number(&value.into())
    }

    fn probes(&self) -> &[Value] {
        self.info["probes"].as_array().unwrap()
    }

    /// A probe's entry in `info --json`.
    #[track_caller]
    pub fn probe(&self, name: &str) -> &Value {
        self.probes().iter().find(|probe| probe["name"] == name).unwrap_or_else(|| panic!("no probe `{name}`"))
    }

    /// Some of the counts in a probe's account.
    #[track_caller]
    pub fn account<const N: usize>(&self, probe: &str, counts: [&str; N]) -> [u64; N] {
        counts.map(|count| number(&self.probe(probe)[count]))
    }

    /// The records that pass `filters`.
    #[track_caller]
    pub fn report(&self, filters: &[&str]) -> Vec<Record> {
        self.parse(filters)
    }

    /// The same, with all their fields.
    #[track_caller]
    pub fn json(&self, filters: &[&str]) -> Vec<Value> {
        self.parse(filters)
    }

    #[track_caller]
    fn parse<T: serde::de::DeserializeOwned>(&self, filters: &[&str]) -> Vec<T> {
        let lines = self.ask(&[&["report", "trace.gflow", "--format", "jsonl"], filters].concat());
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Every record, after asserting that they are in order and as many as `info` says.
    pub fn records(&self) -> &[Record] {
        self.records.get_or_init(|| {
            let records = self.report(&[]);
            assert!(records.is_sorted_by(|a, b| a.seq < b.seq && a.time_ns <= b.time_ns), "records are out of order");
            assert_eq!(self.info["records"], records.len());
            assert_eq!(self.probes().iter().map(|probe| number(&probe["recorded"])).sum::<u64>(), records.len() as u64);
            records
        })
    }

    /// Every record, with all its fields.
    pub fn whole_records(&self) -> &[Value] {
        self.whole_records.get_or_init(|| self.json(&[]))
    }

    /// One probe's records.
    #[track_caller]
    pub fn of(&self, probe: &str) -> Vec<&Record> {
        self.probe(probe);
        self.records().iter().filter(|record| record.probe == probe).collect()
    }

    /// The record of a probe that must have fired once.
    #[track_caller]
    pub fn only(&self, probe: &str) -> &Record {
        let records = self.of(probe);
        assert_eq!(records.len(), 1, "`{probe}` should have one record: {records:?}");
        records[0]
    }

    #[track_caller]
    pub fn phases(&self, probe: &str) -> Vec<&str> {
        self.of(probe).iter().map(|record| record.phase.as_str()).collect()
    }

    /// One captured integer from each of a probe's records.
    #[track_caller]
    pub fn ints(&self, probe: &str, name: &str) -> Vec<u64> {
        self.of(probe).iter().map(|record| record.int(name)).collect()
    }

    /// Each `before` of a probe with its `after`, asserting that none of either is left over.
    #[track_caller]
    pub fn pairs(&self, probe: &str) -> Vec<(&Record, &Record)> {
        let (mut open, mut pairs) = (HashMap::new(), Vec::new());
        for record in self.of(probe) {
            let id = record.id.expect("a record of a pair has an id");
            if record.phase == "before" {
                assert!(open.insert(id, record).is_none(), "{record:?} reuses an id");
            } else {
                let before = open.remove(&id).unwrap_or_else(|| panic!("{record:?} has no `before`"));
                assert_eq!((before.vcpu, before.addr), (record.vcpu, record.addr));
                pairs.push((before, record));
            }
        }
        assert!(open.is_empty(), "{} have no `after`, such as {:?}", open.len(), open.values().next());
        pairs
    }

    /// The pair of a probe that must have fired once.
    #[track_caller]
    pub fn pair(&self, probe: &str) -> (&Record, &Record) {
        let pairs = self.pairs(probe);
        assert_eq!(pairs.len(), 1, "`{probe}` should have one pair: {pairs:?}");
        pairs[0]
    }
}
