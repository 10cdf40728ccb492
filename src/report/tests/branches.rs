//! Counts of blocks under filters, and the counts of branches that follow from them.

use fastrand::Rng;

use super::{block, written};
use crate::addr::VirtAddr;
use crate::recording::fixture::{self, Fixture};
use crate::recording::{FunctionGraph, GraphBlock, Header, Phase, Recording};
use crate::report::{Filter, Format};

/// Block `n` is on line `n + 1`. `count_only` probes have counted `hits`.
fn recording(successors: &[Vec<usize>], hits: &[u64]) -> Recording {
    let (mut fixture, addr) = (Fixture::new(Header::default()), |index: usize| VirtAddr(0x100 + index as u64));
    let probe = fixture.blocks_probe("f");
    let blocks = successors.iter().zip(hits).enumerate().map(|(index, (next, hits))| {
        let site = fixture.site(probe, addr(index).0, "f", if index == 0 { Phase::Enter } else { Phase::Block }).site;
        fixture.counted(site, *hits);
        let plain = block(addr(index), "nop", Some("f.c"), &[Some(index as u32 + 1)]);
        GraphBlock { successors: next.iter().copied().map(addr).collect(), exits: next.is_empty(), ..plain }
    });
    let graph = FunctionGraph { name: "f".into(), entry: addr(0), blocks: blocks.collect() };
    fixture.graph(graph);
    fixture.finish()
}

#[test]
fn branch_records_are_the_ways_that_a_random_walk_took() {
    let (mut branches, mut listed) = (0, 0);
    for seed in 0..60 {
        let (random, last) = (&mut Rng::with_seed(seed), 8);
        let ways = |from: usize| {
            [from + 1]
                .into_iter()
                .chain(Some(random.usize(1..=last)).filter(|to| *to != from + 1 && random.bool()))
                .collect()
        };
        let successors: Vec<Vec<usize>> = (0..last).map(ways).chain([Vec::new()]).collect();
        let (mut hits, mut taken) = (vec![0; last + 1], vec![[0; 2]; last + 1]);
        for _ in 0..random.u8(1..5) {
            let mut at = Some(0);
            while let Some(from) = at {
                let way = random.usize(..successors[from].len().max(1));
                (hits[from], taken[from][way], at) =
                    (hits[from] + 1, taken[from][way] + 1, successors[from].get(way).copied());
            }
        }
        branches += 2 * successors.iter().filter(|ways| ways.len() == 2).count();
        for record in fixture::text(&recording(&successors, &hits), Format::Lcov)
            .lines()
            .filter_map(|line| line.strip_prefix("BRDA:"))
        {
            let [line, _, way, count] = Vec::from_iter(record.split(','))[..] else { panic!("{record}") };
            let (from, way) = (line.parse::<usize>().unwrap() - 1, way.parse::<usize>().unwrap());
            assert_eq!(
                count,
                if hits[from] == 0 { "-".into() } else { taken[from][way].to_string() },
                "seed {seed}: {record}"
            );
            listed += 1;
        }
    }
    assert!(listed > branches * 9 / 10, "{listed} of {branches}");
}

#[test]
fn a_filter_that_cannot_count_a_block_does_not_say_that_it_never_ran() {
    let (recording, filter) = (recording(&[vec![1, 2], vec![2], vec![]], &[4, 0, 4]), Filter::new().vcpu(0..=0));
    let graph = recording.flow_graph("f", &filter).unwrap();
    assert_eq!(Vec::from_iter(graph.counts().map(|(_, count)| count)), [None, Some(0), None]);
    assert_eq!(written(|out| graph.write_svg(out)).matches("ran; filtered out").count(), 2);
    let lcov = String::from_utf8(fixture::export(&recording, &filter, Format::Lcov)).unwrap();
    assert_eq!(Vec::from_iter(lcov.lines().filter(|line| line.contains("DA:"))), ["DA:2,0"]);
}
