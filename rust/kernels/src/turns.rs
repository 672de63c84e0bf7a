//! Plans which clients take a step together: those whose next elements have one shape.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::rows::{OutOfBounds, Population, USUAL_PIECES, at};

const MIXER: u64 = 0x9E37_79B9_7F4A_7C15;

/// Clients' sequences. Two elements have equal `shapes` if they can be stacked.
pub struct Sequences<'a> {
    pub elements: Population<'a>,
    pub shapes: &'a [i64],
}

/// In turn `i`, the clients `members[edges[i]..edges[i + 1]]` take those of `elements`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Turns {
    pub elements: Vec<i64>,
    pub members: Vec<i64>,
    pub edges: Vec<i64>,
}

impl Sequences<'_> {
    #[inline(always)]
    fn element(&self, client: i64, step: i64) -> Result<i64, OutOfBounds> {
        let place = at(self.elements.starts, client)?.wrapping_add(step);
        self.elements.order.map_or(Ok(place), |all| at(all, place))
    }

    #[inline(always)]
    fn hash(&self, client: i64, count: i64) -> Result<u64, OutOfBounds> {
        let mut hash = count as u64;
        if count > 0 {
            // Short sequences repeat their last element, which spares a mispredicted branch.
            for step in 0..count.max(USUAL_PIECES as i64) {
                let shape = at(self.shapes, self.element(client, step.min(count - 1))?)?;
                hash = (hash.rotate_left(26) ^ shape as u64).wrapping_mul(MIXER);
            }
        }
        Ok(hash)
    }

    /// The clients, in groups whose elements have the same shapes, and where each group ends.
    ///
    /// Longer sequences come first. Groups are told apart by a hash, so one may be two.
    pub fn groups(&self) -> Result<[Vec<i64>; 2], OutOfBounds> {
        let mut numbers = FxHashMap::default();
        // For each group: the length of its sequences, and its size.
        let mut groups: Vec<(i64, usize)> = Vec::new();
        let mut of_client = Vec::with_capacity(self.elements.counts.len());
        // The last group to have each first byte of a hash, which is mostly the one that is wanted.
        let mut recent = [((-1, 0), 0); 256];
        for (client, &count) in (0..).zip(self.elements.counts) {
            let key = (count, self.hash(client, count)?);
            let known = &mut recent[key.1.to_be_bytes()[0] as usize];
            if known.0 != key {
                let group = numbers.entry(key).or_insert_with(|| {
                    groups.push((count, 0));
                    groups.len() - 1
                });
                *known = (key, *group);
            }
            groups[known.1].1 += 1;
            of_client.push(known.1);
        }
        let mut ranked: Vec<usize> = (0..groups.len()).collect();
        ranked.sort_by_key(|&group| std::cmp::Reverse(groups[group].0));
        let (mut next, mut ends, mut end) = (vec![0; groups.len()], Vec::new(), 0);
        for group in ranked {
            next[group] = end;
            end += groups[group].1;
            ends.push(end as i64);
        }
        let mut clients = vec![0; of_client.len()];
        for (client, group) in (0..).zip(of_client) {
            clients[next[group]] = client;
            next[group] += 1;
        }
        Ok([clients, ends])
    }

    /// If all have the same shapes, all take every turn.
    fn turns_of_alike(&self, clients: &[i64]) -> Result<Option<Turns>, OutOfBounds> {
        let Some(&first) = clients.first() else {
            return Ok(None);
        };
        let steps = at(self.elements.counts, first)?;
        for &client in clients {
            if at(self.elements.counts, client)? != steps {
                return Ok(None);
            }
        }
        let mut turns = Turns::default();
        turns
            .elements
            .reserve(clients.len() * steps.max(0) as usize);
        turns.members.reserve(clients.len() * steps.max(0) as usize);
        for step in 0..steps {
            turns.edges.push(turns.elements.len() as i64);
            let shape = at(self.shapes, self.element(first, step)?)?;
            for &client in clients {
                let element = self.element(client, step)?;
                if at(self.shapes, element)? != shape {
                    return Ok(None);
                }
                turns.elements.push(element);
            }
            turns.members.extend(0..clients.len() as i64);
        }
        turns.edges.push(turns.elements.len() as i64);
        Ok(Some(turns))
    }

    /// Takes `clients` through their sequences. Members are places in `clients`, and rise in a turn.
    ///
    /// It stays with a shape while any client waits for it, and then goes to the next smaller one,
    /// or back to the largest. So all take their full batches of an epoch, and then their last ones.
    pub fn turns(&self, clients: &[i64]) -> Result<Turns, OutOfBounds> {
        if let Some(turns) = self.turns_of_alike(clients)? {
            return Ok(turns);
        }
        let mut turns = Turns::default();
        let mut taken = vec![0; clients.len()];
        // By shape: members, each with its next element.
        let mut waiting: BTreeMap<i64, Vec<(usize, i64)>> = BTreeMap::new();
        let mut moving: Vec<(usize, i64)> = (0..clients.len()).map(|member| (member, 0)).collect();
        let mut shape = i64::MAX;
        loop {
            turns.edges.push(turns.members.len() as i64);
            let mut last: Option<(i64, &mut Vec<_>)> = None;
            for (member, _) in moving {
                if taken[member] < at(self.elements.counts, clients[member])? {
                    let element = self.element(clients[member], taken[member])?;
                    let next = at(self.shapes, element)?;
                    let queue = match last {
                        Some((known, queue)) if known == next => queue,
                        _ => waiting.entry(next).or_default(),
                    };
                    queue.push((member, element));
                    last = Some((next, queue));
                    taken[member] += 1;
                }
            }
            let smaller = waiting.range(..=shape).next_back();
            let Some((&next, _)) = smaller.or(waiting.last_key_value()) else {
                return Ok(turns);
            };
            (shape, moving) = (next, waiting.remove(&next).unwrap_or_default());
            moving.sort();
            turns.members.extend(moving.iter().map(|x| x.0 as i64));
            turns.elements.extend(moving.iter().map(|x| x.1));
        }
    }
}
