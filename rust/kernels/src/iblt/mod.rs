//! Invertible Bloom lookup tables (Goodrich and Mitzenmacher, 2011), which add up like vectors.
//!
//! A table has `repetitions` rows of `cells`, and a key goes into one cell of each row. A cell of
//! the *sketch* sums the keys' limbs, their checksums and a count, modulo `PRIME`. The same cell of
//! the *sums* adds up their values, which must fit 64 bits.

mod field;
#[cfg(test)]
mod tests;

use crate::fingerprint::fingerprint;
pub use field::PRIME;

#[derive(Debug, PartialEq)]
pub enum Error {
    /// An array's length does not fit the layout.
    Shape,
    LongKey,
    /// The values in one cell add up to more than 64 bits hold.
    Overflow,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub repetitions: usize,
    pub cells: usize,
    pub max_bytes: u32,
    /// How many values each key has.
    pub values: usize,
    pub seed: i64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Peeled {
    pub keys: Vec<Vec<u8>>,
    /// How often each key was inserted.
    pub counts: Vec<i64>,
    /// The sums of one key's values after another's.
    pub values: Vec<i64>,
    /// How many insertions are still in the table.
    pub left: u64,
}

/// The numbers in a cell of the sketch.
pub fn cell_width(max_bytes: u32) -> usize {
    field::limbs_for(max_bytes) + 2
}

/// What one key adds to a sketch, and where.
struct Entry {
    layout: Layout,
    /// One for each row, and then the checksum's.
    salts: Vec<Vec<u8>>,
    salted: Vec<u8>,
    numbers: Vec<u64>,
    cells: Vec<usize>,
}

impl Entry {
    fn new(layout: Layout) -> Self {
        // With these salts a key has the cells that it has in TFF, so the same keys are found.
        let salt = |row| format!("{};", i128::from(layout.seed) + row as i128).into_bytes();
        Self {
            layout,
            salts: (0..=layout.repetitions).map(salt).collect(),
            salted: Vec::new(),
            numbers: vec![1; cell_width(layout.max_bytes)],
            cells: vec![0; layout.repetitions],
        }
    }

    fn set(&mut self, key: &[u8]) -> Result<(), Error> {
        if key.len() > self.layout.max_bytes as usize {
            return Err(Error::LongKey);
        }
        let mut hash = |row: usize| {
            self.salted.clone_from(&self.salts[row]);
            self.salted.extend_from_slice(key);
            fingerprint(&self.salted)
        };
        for (row, cell) in self.cells.iter_mut().enumerate() {
            *cell = row * self.layout.cells + (hash(row) % self.layout.cells as u64) as usize;
        }
        let limbs = self.numbers.len() - 2;
        field::to_limbs(key, &mut self.numbers[..limbs]);
        self.numbers[limbs] = hash(self.layout.repetitions) % PRIME;
        Ok(())
    }

    /// Adds the key so many `times`, and `combine`s `values` once. The sketch must hold residues.
    fn add(
        &self,
        times: u64,
        values: &[i64],
        combine: impl Fn(i64, i64) -> Option<i64>,
        sketch: &mut [i64],
        sums: &mut [i64],
    ) -> Result<(), Error> {
        for cell in &self.cells {
            let numbers = &mut sketch[cell * self.numbers.len()..];
            for (total, number) in numbers.iter_mut().zip(&self.numbers) {
                *total = ((*total as u64).wrapping_add(times * number) % PRIME) as i64;
            }
            for (total, value) in sums[cell * values.len()..].iter_mut().zip(values) {
                *total = combine(*total, *value).ok_or(Error::Overflow)?;
            }
        }
        Ok(())
    }
}

impl Layout {
    /// The lengths of one sketch and its sums, given those of so many `tables`.
    fn lengths(&self, tables: usize, sketches: usize, sums: usize) -> Result<[usize; 2], Error> {
        let length = |width: usize, given| {
            let one = self
                .repetitions
                .checked_mul(self.cells)?
                .checked_mul(width)?;
            (one > 0 && one.checked_mul(tables)? == given).then_some(one)
        };
        let sketch = length(cell_width(self.max_bytes), sketches).ok_or(Error::Shape)?;
        Ok([sketch, length(self.values, sums).ok_or(Error::Shape)?])
    }

    /// Fills a table for each client. `values` are those of one key after another.
    pub fn encode<K: AsRef<[u8]>>(
        &self,
        clients: &[&[K]],
        values: &[i64],
        sketches: &mut [i64],
        sums: &mut [i64],
    ) -> Result<(), Error> {
        let [sketch_length, sums_length] =
            self.lengths(clients.len(), sketches.len(), sums.len())?;
        let keys: usize = clients.iter().map(|keys| keys.len()).sum();
        if keys.checked_mul(self.values) != Some(values.len()) {
            return Err(Error::Shape);
        }
        if clients.is_empty() {
            // No array bounds the layout then.
            return Ok(());
        }
        let (mut entry, mut values) = (Entry::new(*self), values.chunks_exact(self.values));
        let tables =
            (sketches.chunks_exact_mut(sketch_length)).zip(sums.chunks_exact_mut(sums_length));
        for (keys, (sketch, sums)) in clients.iter().zip(tables) {
            sketch.fill(0);
            sums.fill(0);
            for (key, values) in keys.iter().zip(&mut values) {
                entry.set(key.as_ref())?;
                entry.add(1, values, i64::checked_add, sketch, sums)?;
            }
        }
        Ok(())
    }

    /// Takes every key that is alone in some cell out of a sum of tables, until there is none.
    pub fn peel(&self, sketch: &mut [i64], sums: &mut [i64]) -> Result<Peeled, Error> {
        self.lengths(1, sketch.len(), sums.len())?;
        sketch
            .iter_mut()
            .for_each(|x| *x = field::residue(*x) as i64);
        let width = cell_width(self.max_bytes);
        let count_of = |sketch: &[i64], cell: usize| sketch[(cell + 1) * width - 1] as u64;
        let (mut entry, mut found) = (Entry::new(*self), Peeled::default());
        let all = 0..self.repetitions * self.cells;
        let mut pending: Vec<usize> = all.clone().collect();
        while let Some(cell) = pending.pop() {
            let Some(key) = lone_key(&sketch[cell * width..][..width], &mut entry) else {
                continue;
            };
            // Counts then only fall, so a cell gives one key at most, even in a damaged table.
            let count = count_of(sketch, cell);
            let is_held = |&cell: &usize| count_of(sketch, cell) >= count;
            if !entry.cells.contains(&cell) || !entry.cells.iter().all(is_held) {
                continue;
            }
            let values = sums[cell * self.values..][..self.values].to_vec();
            entry.add(PRIME - count, &values, i64::checked_sub, sketch, sums)?;
            found.values.extend(values);
            pending.extend(&entry.cells);
            found.keys.push(key);
            found.counts.push(count as i64);
        }
        let counts = all.map(|cell| count_of(sketch, cell));
        found.left = (counts.fold(0, u64::saturating_add)).div_ceil(self.repetitions as u64);
        Ok(found)
    }
}

/// The key of which `cell` holds only copies. `entry` is then set to it.
fn lone_key(cell: &[i64], entry: &mut Entry) -> Option<Vec<u8>> {
    let &[ref limbs @ .., checksum, count @ 1..=i64::MAX] = cell else {
        return None;
    };
    let inverse = field::inverse(count as u64);
    let divide = |&total: &i64| total as u64 * inverse % PRIME;
    let key = field::from_limbs(limbs.iter().map(divide))?;
    entry.set(&key).ok()?;
    (entry.numbers[limbs.len()] == divide(&checksum)).then_some(key)
}
