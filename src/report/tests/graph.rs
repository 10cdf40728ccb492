use super::written;
use crate::addr::VirtAddr;
use crate::recording::fixture::Fixture;
use crate::recording::{FunctionGraph, GraphBlock, GraphInstruction, Header, Phase};
use crate::report::{Filter, FlowGraph};

/// A block of one instruction.
fn block(start: u64, successors: &[u64], exits: bool, text: &str) -> GraphBlock {
    let start = VirtAddr(start);
    let instruction = GraphInstruction { addr: start, text: text.into(), file: None, line: None, source: None };
    let successors = successors.iter().copied().map(VirtAddr).collect();
    GraphBlock { start, successors, exits, instructions: vec![instruction] }
}

fn finish(mut fixture: Fixture, blocks: Vec<GraphBlock>) -> FlowGraph {
    fixture.graph(FunctionGraph { name: "f".into(), entry: VirtAddr(0), blocks });
    fixture.finish().flow_graph("f", &Filter::new()).unwrap()
}

/// Block `n` has one record and `n` counted hits.
fn graph(successors: &[Vec<u64>], text: &str) -> FlowGraph {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("f");
    let blocks = Vec::from_iter((0..).zip(successors).map(|(number, successors)| {
        let row = fixture.site(probe, number, "f", Phase::Block);
        fixture.counted(row.site, number);
        fixture.row(0, row);
        block(number, successors, successors.is_empty(), text)
    }));
    finish(fixture, blocks)
}

/// Left, top, right and bottom of each block in the picture.
fn boxes(svg: &str) -> Vec<[f64; 4]> {
    let number = |text: &str, after: &str, index| -> f64 {
        text.split_once(after).unwrap().1.split([' ', ')', '"']).nth(index).unwrap().parse().unwrap()
    };
    let boxes = svg.split("<g class=\"block").skip(1).map(|block| {
        let (left, top) = (number(block, "translate(", 0), number(block, "translate(", 1));
        [left, top, left + number(block, "<rect width=\"", 0), top + number(block, " height=\"", 0)]
    });
    boxes.collect()
}

#[test]
fn counts_join_records_and_counted_hits() {
    let graph = graph(&[vec![1, 2], vec![2], vec![]], "nop");
    assert_eq!(graph.counts().map(|(_, count)| count).collect::<Vec<_>>(), [Some(1), Some(2), Some(3)]);
}

#[test]
fn code_stays_text_in_dot_and_svg() {
    let graph = graph(&[vec![]], "<script>&\"\\\x1b");
    assert!(written(|out| graph.write_svg(out)).contains(r#">&lt;script&gt;&amp;"\\u{1b}</text>"#));
    assert!(written(|out| graph.write_dot(out)).contains(r#"\l<script>&amp;\"\\\\u{1b}\l""#));
}

#[test]
fn blocks_never_overlap_and_every_block_that_is_jumped_to_has_an_arrow() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let size = random.u64(1..60);
        let successors: Vec<Vec<_>> = (0..size)
            .map(|_| (0..[0, 1, 1, 2, 2, 2, 9][random.usize(..7)]).map(|_| random.u64(..size)).collect())
            .collect();
        let svg = written(|out| graph(&successors, "nop").write_svg(out));
        let boxes = boxes(&svg);
        assert_eq!(boxes.len(), successors.len());
        for (index, a) in boxes.iter().enumerate() {
            assert!(boxes[..index].iter().all(|b| a[2] < b[0] || b[2] < a[0] || a[3] < b[1] || b[3] < a[1]), "{seed}");
        }
        let targets: std::collections::BTreeSet<_> = successors.iter().flatten().collect();
        assert!(svg.matches("marker-end").count() >= targets.len());
    }
}

#[test]
fn a_tangle_is_refused_as_svg_and_still_written_as_dot() {
    let successors: Vec<_> = (0..2000).map(|block| vec![block + 1, (block + 1000) % 2000]).collect();
    let graph = graph(&successors, "nop");
    assert!(graph.write_svg(&mut Vec::new()).unwrap_err().to_string().contains("--format dot"));
    assert_eq!(written(|out| graph.write_dot(out)).matches("label=").count(), 2000);
}

#[test]
fn folding_keeps_the_shape_of_what_ran() {
    // A straight way through the even blocks, each of which could also have gone to an odd one. Block 20 loops.
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("f");
    let blocks = Vec::from_iter((0..=60).map(|number| {
        let site = fixture.site(probe, number, "f", Phase::Block).site;
        fixture.counted(site, if number == 20 { 7 } else { 1 - number % 2 });
        let ways = [number + 1, number + 2].into_iter().chain((number == 20).then_some(20));
        block(number, &Vec::from_iter(ways), number == 60, "nop")
    }));
    let folded = finish(fixture, blocks).folded();
    let expected = [(0, 1), (20, 7), (22, 1)].map(|(at, hits)| (VirtAddr(at), Some(hits)));
    assert_eq!(Vec::from_iter(folded.counts()), expected);
    let svg = written(|out| folded.write_svg(out));
    assert!(svg.contains("30 blocks that never ran") && svg.contains("… 6 more lines"));
    assert_eq!(svg.matches("marker-end").count(), 3);
}
