//! Adds each client's row to the total of its key.

use std::ops::AddAssign;

/// `rows` has a row for each of `keys`, and `totals` one of the same `width` for each possible key.
///
/// Stops at the first key that has no total, and gives its position.
pub fn add_rows<Key, Value, Total>(
    keys: &[Key],
    rows: &[Value],
    width: usize,
    totals: &mut [Total],
) -> Result<(), usize>
where
    Key: Copy + TryInto<usize>,
    Value: Copy + Into<Total>,
    Total: AddAssign,
{
    let place = |key: Key| key.try_into().unwrap_or(usize::MAX);
    if width == 1 {
        for (client, (&key, &value)) in keys.iter().zip(rows).enumerate() {
            *totals.get_mut(place(key)).ok_or(client)? += value.into();
        }
    } else if width > 1 {
        for (client, (&key, row)) in keys.iter().zip(rows.chunks_exact(width)).enumerate() {
            let total = totals
                .chunks_exact_mut(width)
                .nth(place(key))
                .ok_or(client)?;
            for (total, &value) in total.iter_mut().zip(row) {
                *total += value.into();
            }
        }
    }
    Ok(())
}
