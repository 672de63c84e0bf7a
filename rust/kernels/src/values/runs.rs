//! Where numbers lie, and how a thread gets at a piece of them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use memmap2::{Mmap, MmapOptions};

use super::Format;

/// Threads take the data in pieces of this size, which stay in the second cache.
pub const PIECE_BYTES: usize = 256 << 10;

/// So much of a file is mapped at a time, from the start of a huge page.
const WINDOW_BYTES: u64 = 16 << 20;
const HUGE_PAGE: u64 = 2 << 20;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Memory(&'a [u8]),
    /// A path, an offset and a length.
    File(&'a Path, u64, usize),
}

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub source: Source<'a>,
    pub format: Format,
}

impl Run<'_> {
    pub fn bytes(&self) -> usize {
        match self.source {
            Source::Memory(bytes) => bytes.len(),
            Source::File(.., length) => length,
        }
    }
}

pub fn cut(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length)
        .step_by(step)
        .map(move |start| start..length.min(start + step))
}

/// The part of a file that one thread has mapped. The process stays small, whatever the file.
#[derive(Default)]
pub struct Window<'a>(Option<(&'a Path, u64, Mmap)>);

impl<'a> Window<'a> {
    pub fn show(&mut self, source: Source<'a>, range: Range<usize>) -> io::Result<&[u8]> {
        let (path, first) = match source {
            Source::Memory(bytes) => return Ok(&bytes[range]),
            Source::File(path, offset, _) => (path, offset.saturating_add(range.start as u64)),
        };
        let end = first.saturating_add(range.len() as u64);
        let covering = self.0.take().filter(|(known, start, map)| {
            known.as_os_str() == path.as_os_str()
                && *start <= first
                && end <= start + map.len() as u64
        });
        let (_, start, map) = self
            .0
            .insert(covering.map_or_else(|| map(path, first..end), Ok)?);
        let skip = (first - *start) as usize;
        Ok(&map[skip..skip + range.len()])
    }
}

fn map(path: &Path, wanted: Range<u64>) -> io::Result<(&Path, u64, Mmap)> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size < wanted.end {
        return Err(io::Error::other("the file is cut short"));
    }
    let start = wanted.start - wanted.start % HUGE_PAGE;
    let length = size.min(wanted.end.max(start + WINDOW_BYTES)) - start;
    let mut options = MmapOptions::new();
    // SAFETY: as with the formats' own libraries, nobody may rewrite the file in place meanwhile.
    // Any bytes are valid numbers, and the file had these bytes a moment ago.
    let map = unsafe {
        options
            .offset(start)
            .len(length as usize)
            .map_copy_read_only(&file)?
    };
    Ok((path, start, map))
}
