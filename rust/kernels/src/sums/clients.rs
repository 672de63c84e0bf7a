//! Where the clients' values lie in memory.

use std::cmp::Reverse;
use std::marker::PhantomData;
use std::ops::Range;

use super::integer::Integer;

/// How one client's tensor is stored.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Bytes between neighbours along each axis.
    pub strides: Vec<isize>,
    /// Whether the byte order is the opposite of this machine's.
    pub swapped: bool,
}

/// The address of each client's first element.
#[derive(Clone, Copy)]
pub enum Origins<'a> {
    /// `count` clients, `step` bytes apart, which all have the first layout.
    Stacked {
        first: *const u8,
        count: usize,
        step: isize,
    },
    /// An address and the index of a layout for each client.
    Separate(&'a [(*const u8, usize)]),
}

/// One tensor for each client, all of one shape, borrowed from wherever they are.
pub struct Clients<'a, T> {
    shape: &'a [usize],
    layouts: &'a [Layout],
    origins: Origins<'a>,
    values: PhantomData<&'a T>,
}

// SAFETY: the pointers are only read, and `Clients::new` requires them to be readable for 'a.
unsafe impl Sync for Origins<'_> {}
// SAFETY: as for `Sync`.
unsafe impl Send for Origins<'_> {}

impl<'a, T: Integer> Clients<'a, T> {
    /// # Safety
    ///
    /// Each layout has one stride for each axis of `shape`. For every client and every index in
    /// `shape`, the origin plus the index times the strides is the address of a `T`, aligned or
    /// not, that stays readable and unchanged for `'a`.
    pub unsafe fn new(shape: &'a [usize], layouts: &'a [Layout], origins: Origins<'a>) -> Self {
        Self {
            shape,
            layouts,
            origins,
            values: PhantomData,
        }
    }

    /// The number of elements in one client's tensor.
    pub fn width(&self) -> usize {
        self.shape.iter().product()
    }

    /// The axes from slowest to fastest in memory. Totals are written in this order.
    pub fn memory_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.shape.len()).collect();
        if let Some(layout) = self.layouts.first() {
            // A broadcast axis goes outermost, which leaves contiguous runs inside.
            order.sort_by_key(|&axis| Reverse(layout.strides[axis].unsigned_abs().wrapping_sub(1)));
        }
        order
    }

    /// The values as a matrix whose columns run in memory order.
    pub(super) fn in_memory_order(&self) -> Matrix<'a, T> {
        let mut matrix = self.matrix(&self.memory_order());
        if let Origins::Stacked { first, count, step } = &mut matrix.origins
            && *step < 0
            && *count > 0
        {
            *first = first.wrapping_offset(*step * (*count as isize - 1));
            *step = -*step;
        }
        matrix
    }

    /// The values as a matrix with the clients in their own order and columns in C order.
    pub(super) fn in_c_order(&self) -> Matrix<'a, T> {
        self.matrix(&Vec::from_iter(0..self.shape.len()))
    }

    fn matrix(&self, order: &[usize]) -> Matrix<'a, T> {
        let mut origins = self.origins;
        let (rows, repeats) = match &mut origins {
            Origins::Stacked { count, step: 0, .. } if *count > 1 => {
                (1, std::mem::replace(count, 1))
            }
            Origins::Stacked { count, .. } => (*count, 1),
            Origins::Separate(each) => (each.len(), 1),
        };
        let walk = |layout| Walk::new(self.shape, layout, order, size_of::<T>());
        Matrix {
            rows,
            repeats,
            width: self.width(),
            walks: self.layouts.iter().map(walk).collect(),
            origins,
            values: PhantomData,
        }
    }
}

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    stride: isize,
}

/// A layout with its axes in visiting order, and merged wherever they form one even run.
pub(super) struct Walk {
    /// The fastest axis first; never empty.
    axes: Vec<Axis>,
    pub swapped: bool,
    /// Whether the elements can be used as one slice.
    pub plain: bool,
}

impl Walk {
    fn new(shape: &[usize], layout: &Layout, order: &[usize], size: usize) -> Self {
        let mut axes: Vec<Axis> = Vec::new();
        for &axis in order.iter().rev().filter(|&&axis| shape[axis] != 1) {
            let (len, stride) = (shape[axis], layout.strides[axis]);
            match axes.last_mut() {
                Some(inner) if inner.stride.checked_mul(inner.len as isize) == Some(stride) => {
                    inner.len *= len;
                }
                _ => axes.push(Axis { len, stride }),
            }
        }
        let stride = size as isize;
        if axes.is_empty() {
            axes.push(Axis { len: 1, stride });
        }
        Self {
            plain: axes.len() == 1 && axes[0].stride == stride && !layout.swapped,
            swapped: layout.swapped,
            axes,
        }
    }

    pub fn inner_stride(&self) -> isize {
        self.axes[0].stride
    }

    /// Splits `columns` into evenly strided runs, and gives `visit` each run's offset in bytes
    /// and its place within `columns`.
    #[inline(always)]
    pub fn runs(&self, columns: Range<usize>, mut visit: impl FnMut(isize, Range<usize>)) {
        let inner = self.axes[0];
        let Some(&next) = self.axes.get(1) else {
            return visit(columns.start as isize * inner.stride, 0..columns.len());
        };
        let mut done = 0;
        while done < columns.len() {
            // Dividing once for each plane keeps short runs cheap.
            let column = columns.start + done;
            let (mut skip, line) = (column % inner.len, column / inner.len);
            let (mut plane, mut rest) = (0, line / next.len);
            for axis in &self.axes[2..] {
                plane += (rest % axis.len) as isize * axis.stride;
                rest /= axis.len;
            }
            for line in line % next.len..next.len {
                let end = columns.len().min(done + inner.len - skip);
                let offset = plane + line as isize * next.stride + skip as isize * inner.stride;
                visit(offset, done..end);
                (done, skip) = (end, 0);
                if done == columns.len() {
                    break;
                }
            }
        }
    }
}

/// A value at any address.
#[derive(Clone, Copy, Default)]
#[repr(C, packed)]
pub(super) struct Unaligned<T: Copy>(pub T);

/// The clients as rows of `width` columns.
pub(super) struct Matrix<'a, T> {
    pub rows: usize,
    /// How many clients each row stands for: a broadcast value is read only once.
    pub repeats: usize,
    pub width: usize,
    pub walks: Vec<Walk>,
    pub origins: Origins<'a>,
    values: PhantomData<&'a T>,
}

impl<T: Integer> Matrix<'_, T> {
    /// Part of a row: in place if possible, or else copied into `buffer`.
    #[inline(always)]
    pub fn read<'b>(
        &'b self,
        row: usize,
        columns: Range<usize>,
        buffer: &'b mut Vec<Unaligned<T>>,
    ) -> &'b [Unaligned<T>] {
        assert!(row < self.rows && columns.start < columns.end && columns.end <= self.width);
        let (origin, layout) = match self.origins {
            Origins::Stacked { first, step, .. } => (first.wrapping_offset(row as isize * step), 0),
            Origins::Separate(each) => each[row],
        };
        let walk = &self.walks[layout];
        if walk.plain {
            let start = origin.cast::<Unaligned<T>>().wrapping_add(columns.start);
            // SAFETY: the row and columns are in range, and a plain row is contiguous.
            return unsafe { std::slice::from_raw_parts(start, columns.len()) };
        }
        buffer.resize(columns.len(), Unaligned::default());
        // SAFETY: the row and columns are in range, and this is the row's own walk.
        unsafe { gather(origin, walk, columns, buffer) };
        buffer
    }
}

/// # Safety
///
/// `origin` and `walk` describe a row that has these columns.
#[inline(never)]
unsafe fn gather<T: Integer>(
    origin: *const u8,
    walk: &Walk,
    columns: Range<usize>,
    buffer: &mut [Unaligned<T>],
) {
    let stride = walk.inner_stride();
    walk.runs(columns, |offset, place| {
        let (start, slots) = (origin.wrapping_offset(offset), &mut buffer[place]);
        let mut copy = |stride: isize| {
            for (index, slot) in slots.iter_mut().enumerate() {
                // SAFETY: `runs` gives only addresses of the row's elements.
                *slot = unsafe { *start.offset(index as isize * stride).cast() };
            }
        };
        // With a constant stride the compiler copies whole vectors.
        let size = size_of::<T>() as isize;
        match stride {
            _ if stride == size => copy(size),
            _ if stride == 2 * size => copy(2 * size),
            _ if stride == -size => copy(-size),
            _ => copy(stride),
        }
    });
    if walk.swapped {
        for slot in buffer {
            slot.0 = slot.0.swap_bytes();
        }
    }
}
