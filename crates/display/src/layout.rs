//! A queue's graph in layers from left to right. An edge that skips a layer gets a lane of its own through it.

use drover_model::graph::Graph;

pub const NODE_WIDTH: u32 = 168;
pub const NODE_HEIGHT: u32 = 48;
const LAYER_GAP: u32 = 56;
const ROW_GAP: u32 = 14;
const MARGIN: u32 = 24;
/// Past this, long edges go straight.
const MAX_LANES: usize = 20_000;
const SWEEPS: usize = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    /// The top left corner of each step.
    pub corners: Vec<(u32, u32)>,
    /// All edges, as one SVG path.
    pub edges: String,
    pub width: u32,
    pub height: u32,
}

/// A step, or a lane.
#[derive(Default)]
struct Cell {
    layer: usize,
    before: Vec<usize>,
    after: Vec<usize>,
    middle: f64,
}

fn cells_of(graph: &Graph) -> Vec<Cell> {
    let mut cells: Vec<Cell> = graph.needs.iter().map(|_| Cell::default()).collect();
    for step in &graph.order {
        cells[*step].layer =
            graph.needs[*step].iter().map(|need| cells[*need].layer + 1).max().unwrap_or_default();
    }
    for (step, later) in graph.needed_by.iter().enumerate() {
        // The edges of one step share their lanes.
        let mut chain = vec![step];
        for next in later {
            let span = cells[*next].layer - cells[step].layer;
            while chain.len() < span && cells.len() < graph.needs.len() + MAX_LANES {
                let (last, lane) = (chain[chain.len() - 1], cells.len());
                cells[last].after.push(lane);
                cells.push(Cell { layer: cells[last].layer + 1, before: vec![last], ..Cell::default() });
                chain.push(lane);
            }
            let from = chain[span.min(chain.len()) - 1];
            cells[from].after.push(*next);
            cells[*next].before.push(from);
        }
    }
    cells
}

/// Puts each cell of a layer as near as it can be to the middle of its neighbours on one side.
fn place(cells: &mut [Cell], layer: &mut [usize], steps: usize, is_forward: bool) {
    for at in layer.iter().copied() {
        let neighbours = if is_forward { &cells[at].before } else { &cells[at].after };
        if !neighbours.is_empty() {
            cells[at].middle =
                neighbours.iter().map(|other| cells[*other].middle).sum::<f64>() / neighbours.len() as f64;
        }
    }
    layer.sort_by(|one, other| cells[*one].middle.total_cmp(&cells[*other].middle));
    let (mut free_from, mut pushed) = (f64::MIN, 0.0);
    for at in layer.iter().copied() {
        let half = f64::from(if at < steps { NODE_HEIGHT + ROW_GAP } else { ROW_GAP }) / 2.0;
        let middle = cells[at].middle.max(free_from + half);
        (pushed, cells[at].middle, free_from) = (pushed + middle - cells[at].middle, middle, middle + half);
    }
    layer.iter().for_each(|at| cells[*at].middle -= (pushed / layer.len() as f64).round());
}

pub fn lay_out(graph: &Graph) -> Layout {
    let (mut cells, steps) = (cells_of(graph), graph.needs.len());
    let mut layers = vec![Vec::new(); cells.iter().map(|cell| cell.layer + 1).max().unwrap_or_default()];
    cells.iter().enumerate().for_each(|(at, cell)| layers[cell.layer].push(at));
    for sweep in 0..=SWEEPS {
        let (is_forward, count) = (sweep % 2 == 0, layers.len());
        for at in 0..count {
            place(&mut cells, &mut layers[if is_forward { at } else { count - 1 - at }], steps, is_forward);
        }
    }
    let top = cells.iter().map(|cell| cell.middle).fold(f64::MAX, f64::min);
    let left_middle = |cell: &Cell| {
        (
            MARGIN + cell.layer as u32 * (NODE_WIDTH + LAYER_GAP),
            MARGIN + NODE_HEIGHT / 2 + (cell.middle - top).round() as u32,
        )
    };
    let mut edges = String::new();
    for (from, to) in cells.iter().flat_map(|cell| cell.after.iter().map(move |next| (cell, *next))) {
        let ((x, y), (to_x, to_y)) = (left_middle(from), left_middle(&cells[to]));
        let (x, bend) = (x + NODE_WIDTH, (x + NODE_WIDTH + to_x) / 2);
        edges += &format!("M{x} {y}C{bend} {y} {bend} {to_y} {to_x} {to_y}");
        if to >= steps {
            edges += &format!("h{NODE_WIDTH}");
        }
    }
    let (width, height) =
        cells.iter().map(left_middle).fold((0, 0), |(width, height), (x, y)| (x.max(width), y.max(height)));
    Layout {
        corners: cells[..steps].iter().map(left_middle).map(|(x, y)| (x, y - NODE_HEIGHT / 2)).collect(),
        edges,
        width: width + NODE_WIDTH + MARGIN,
        height: height + NODE_HEIGHT / 2 + MARGIN,
    }
}

#[cfg(test)]
mod tests {
    use drover_model::queues::StepSpec;

    use super::*;

    fn graph(needs: &[Vec<usize>]) -> Graph {
        let step = |(at, needs): (usize, &Vec<usize>)| StepSpec {
            id: at.to_string(),
            needs: Some(needs.iter().map(usize::to_string).collect()),
            ..StepSpec::default()
        };
        Graph::new(&needs.iter().enumerate().map(step).collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn steps_never_overlap_and_stand_to_the_right_of_what_they_need() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let needs: Vec<Vec<usize>> = (0..random.usize(1..40))
                .map(|at| (0..at).filter(|_| random.usize(..at) < 2).collect())
                .collect();
            let Layout { corners, width, height, .. } = lay_out(&graph(&needs));
            for (at, (x, y)) in corners.iter().enumerate() {
                assert!(x + NODE_WIDTH < width && y + NODE_HEIGHT < height);
                assert!(needs[at].iter().all(|need| corners[*need].0 + NODE_WIDTH < *x));
                assert!(
                    corners[..at].iter().all(|other| other.0 != *x || other.1.abs_diff(*y) > NODE_HEIGHT),
                    "{needs:?}"
                );
            }
        }
    }

    #[test]
    fn two_chains_that_are_written_crosswise_do_not_cross() {
        let corners = lay_out(&graph(&[vec![], vec![], vec![1], vec![0]])).corners;
        assert_eq!((corners[0].1, corners[1].1), (corners[3].1, corners[2].1));
    }
}
