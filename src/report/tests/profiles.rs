use std::collections::BTreeMap;

use super::{generated, written};
use crate::report::{Filter, Weight};

fn parse(folded: &str) -> BTreeMap<String, u64> {
    let lines = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    lines.map(|(path, weight)| (path.into(), weight.parse().unwrap())).collect()
}

fn sum<'a>(weights: impl Iterator<Item = (&'a [&'static str], u64)>) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    for (path, weight) in weights {
        *sums.entry(Vec::from_iter(path.iter().map(|name| name.replace(';', ":"))).join(";")).or_default() += weight;
    }
    sums
}

#[test]
fn folded_stacks_add_up_samples_or_self_time() {
    let (recording, expected) = generated::recording(1, 3000, false);
    let folded = |filter: Filter, weight| parse(&written(|out| recording.profile(&filter, weight)?.write_folded(out)));
    assert_eq!(folded(Filter::new(), None), sum(expected.samples.iter().map(|(path, count)| (&path[..], *count))));
    let times = |wanted: fn(&generated::Call) -> bool| {
        sum(expected.calls.iter().filter(|call| wanted(call)).map(|call| (&call.path[..], call.self_ns)))
    };
    assert_eq!(folded(Filter::new(), Some(Weight::Calls)), times(|_| true));
    assert_eq!(folded(Filter::new().condition("size < 1000"), None), times(|call| call.size < 1000));
    assert_eq!(folded(Filter::new().condition("duration_ns > 9000"), None), times(|call| call.duration > 9000));
    assert_eq!(folded(Filter::new(), Some(Weight::Stacks)).values().sum::<u64>(), expected.hits);
    assert_eq!(folded(Filter::new().probe("marker"), None), [("store".into(), 2 * expected.ranges)].into());
}

#[test]
fn the_paths_of_a_task_start_with_its_name() {
    let (recording, expected) = generated::recording(2, 300, true);
    let folded = parse(&written(|out| recording.profile(&Filter::new(), Some(Weight::Calls))?.write_folded(out)));
    let in_task = folded.iter().filter(|(path, _)| path.starts_with("worker;")).map(|(_, ns)| ns).sum::<u64>();
    assert_eq!(in_task, expected.calls.iter().filter(|call| call.vcpu == 1).map(|call| call.self_ns).sum::<u64>());
}
