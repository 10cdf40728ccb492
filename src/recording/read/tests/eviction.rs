use std::collections::VecDeque;

use crate::recording::fixture::{EXIT, Fixture, account, copy, open, seqs};
use crate::recording::{Header, Phase};
use crate::report::Filter;

/// The reference keeps one queue for each module, and really removes what is evicted.
#[test]
fn max_records_and_clear_agree_with_queues() {
    for seed in 0..150 {
        let (mut random, mut fixture) = (fastrand::Rng::with_seed(seed), Fixture::new(Header::default()));
        let limits = [None, Some(random.u64(..4)), Some(random.u64(..40))];
        let (mut modules, mut rows) = (Vec::new(), Vec::new());
        for (index, limit) in limits.iter().enumerate() {
            modules.push(fixture.module(&format!("m{index}"), *limit));
            for name in [2 * index, 2 * index + 1] {
                let probe = fixture.probe(&name.to_string());
                rows.push(fixture.site(probe, 0x1000, "f", Phase::Before));
            }
        }
        let (mut queues, mut hits) = ([const { VecDeque::new() }; 3], [0; 6]);
        for seq in 1..random.u64(1..150) {
            let (probe, module) = (random.usize(..6), random.usize(..3));
            fixture.row(seq, rows[probe].clone());
            hits[probe] += 1;
            queues[probe / 2].push_back((seq, probe));
            if limits[probe / 2].is_some_and(|limit| queues[probe / 2].len() as u64 > limit) {
                queues[probe / 2].pop_front();
            }
            match random.u8(..60) {
                0 => (fixture.clear(modules[module]), queues[module].clear()).0,
                1..8 => fixture.end_segment(),
                _ => {}
            }
        }
        let mut kept: Vec<_> = queues.into_iter().flatten().collect();
        kept.sort_unstable();

        let (killed, finished) = (open(&fixture.bytes()).unwrap(), open(&fixture.close(EXIT)).unwrap());
        let copy = copy(&killed, &Filter::new());
        assert!(!killed.is_complete() && finished.is_complete());
        for recording in [killed, finished, copy] {
            assert_eq!(seqs(&recording, &Filter::new()), kept.iter().map(|(seq, _)| *seq).collect::<Vec<_>>());
            for (probe, hits) in hits.into_iter().enumerate() {
                let recorded = kept.iter().filter(|(_, owner)| *owner == probe).count() as u64;
                assert_eq!(account(&recording, &probe.to_string()), [hits, recorded, 0, hits - recorded, 0], "{seed}");
            }
        }
    }
}
