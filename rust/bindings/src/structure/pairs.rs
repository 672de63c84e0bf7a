//! The walk over two nests side by side.

use pyo3::prelude::*;
use pyo3::types::PyInt;
use rustc_hash::FxHashMap;

use super::Object;
use super::cpython::is_shared;
use super::fault::Outcome;
use super::node::Reader;
use super::trail::{Address, Trail, check_depth};

/// A matching pair is remembered only if walking it again would take more steps than this.
const WORTH_REMEMBERING: u64 = 64;

/// How a value is reached from its container.
pub enum Step<'py> {
    Position(usize),
    Key(Object<'py>),
}

pub struct Pair<'py> {
    pub step: Step<'py>,
    pub a: Object<'py>,
    pub b: Object<'py>,
}

pub enum Verdict {
    /// The pair is dealt with.
    Settled,
    /// The pair are containers, and any children that need a visit are in `Walk::pending`.
    Opened,
    Stop,
}

pub trait Judge<'py> {
    fn visit(&mut self, walk: &mut Walk<'py>, pair: &Pair<'py>) -> Outcome<Verdict>;

    /// How many mismatches the judge has seen without stopping the walk.
    fn mismatches(&self) -> usize {
        0
    }
}

struct Frame<'py> {
    pair: Pair<'py>,
    /// The length of `pending`, the steps taken and the mismatches seen before the visit.
    pending: usize,
    steps: u64,
    mismatches: usize,
}

#[derive(Default)]
pub struct Walk<'py> {
    pub reader: Reader<'py>,
    /// A visit pushes children in the order that they should be visited in.
    pub pending: Vec<Pair<'py>>,
    frames: Vec<Frame<'py>>,
    trails: (Trail, Trail),
    /// Shared containers that matched, so that a nest of shared parts costs its size in memory.
    matched: FxHashMap<(Address, Address), Pair<'py>>,
}

impl<'py> Walk<'py> {
    /// Returns false if the judge stopped the walk.
    pub fn run(judge: &mut impl Judge<'py>, a: &Object<'py>, b: &Object<'py>) -> PyResult<bool> {
        let mut walk = Self::default();
        let mut pair = Pair {
            step: Step::Position(0),
            a: a.clone(),
            b: b.clone(),
        };
        loop {
            let (pending, steps) = (walk.pending.len(), walk.reader.pace.steps);
            let mismatches = judge.mismatches();
            let verdict = walk
                .visit(judge, &pair)
                .map_err(|fault| fault.at(|| walk.path(&pair)))?;
            let frame = Frame {
                pair,
                pending,
                steps,
                mismatches,
            };
            match verdict {
                Verdict::Stop => return Ok(false),
                Verdict::Opened if walk.pending.len() > pending => walk.frames.push(frame),
                _ => walk.close(frame, judge.mismatches()),
            }
            while let Some(frame) = walk
                .frames
                .pop_if(|frame| frame.pending == walk.pending.len())
            {
                walk.trails.0.leave(&frame.pair.a);
                walk.trails.1.leave(&frame.pair.b);
                walk.close(frame, judge.mismatches());
            }
            match walk.pending.pop() {
                Some(next) => pair = next,
                None => return Ok(true),
            }
        }
    }

    #[inline]
    fn visit(&mut self, judge: &mut impl Judge<'py>, pair: &Pair<'py>) -> Outcome<Verdict> {
        self.reader.pace.advance(pair.a.py(), 1)?;
        if self
            .matched
            .contains_key(&(pair.a.as_ptr(), pair.b.as_ptr()))
        {
            return Ok(Verdict::Settled);
        }
        let before = self.pending.len();
        let verdict = judge.visit(self, pair)?;
        if let Verdict::Opened = verdict {
            check_depth(self.frames.len())?;
            if self.pending.len() > before {
                self.trails.0.enter(&pair.a)?;
                self.trails.1.enter(&pair.b)?;
                self.pending[before..].reverse();
            }
        }
        Ok(verdict)
    }

    #[inline]
    fn close(&mut self, frame: Frame<'py>, mismatches: usize) {
        let Frame { pair, .. } = frame;
        if self.reader.pace.steps - frame.steps > WORTH_REMEMBERING
            && mismatches == frame.mismatches
            && (is_shared(&pair.a) || is_shared(&pair.b))
        {
            self.matched
                .insert((pair.a.as_ptr(), pair.b.as_ptr()), pair);
        }
    }

    /// The steps from the roots to the pair that is being visited.
    pub fn path(&self, visited: &Pair<'py>) -> Vec<Object<'py>> {
        let pairs = self
            .frames
            .iter()
            .map(|frame| &frame.pair)
            .chain([visited])
            .skip(1);
        let steps = pairs.map(|pair| match &pair.step {
            Step::Position(index) => PyInt::new(pair.a.py(), *index).into_any(),
            Step::Key(key) => key.clone(),
        });
        steps.collect()
    }
}
