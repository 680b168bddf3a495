//! Doubly linked lists threaded through a slab, so that queues need no memory of their own.

const NONE: u32 = u32::MAX;

/// The neighbours of every item of one slab; an item is in at most one list that uses these.
pub(super) struct Links(Box<[[u32; 2]]>);

impl Links {
    pub(super) fn new(items: usize) -> Self {
        Self(vec![[NONE; 2]; items].into())
    }

    pub(super) fn next(&self, item: u32) -> Option<u32> {
        Some(self.0[item as usize][1]).filter(|&next| next != NONE)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct List {
    head: u32,
    tail: u32,
    pub len: u32,
}

impl List {
    #[inline]
    pub(super) fn front(&self) -> Option<u32> {
        (self.len != 0).then_some(self.head)
    }

    pub(super) fn iter<'a>(&self, links: &'a Links) -> impl Iterator<Item = u32> + use<'a> {
        std::iter::successors(self.front(), |&item| links.next(item))
    }

    pub(super) fn push(&mut self, links: &mut Links, item: u32) {
        links.0[item as usize] = [if self.len == 0 { NONE } else { self.tail }, NONE];
        match self.len {
            0 => self.head = item,
            _ => links.0[self.tail as usize][1] = item,
        }
        self.tail = item;
        self.len += 1;
    }

    pub(super) fn push_front(&mut self, links: &mut Links, item: u32) {
        links.0[item as usize] = [NONE, self.front().unwrap_or(NONE)];
        match self.len {
            0 => self.tail = item,
            _ => links.0[self.head as usize][0] = item,
        }
        self.head = item;
        self.len += 1;
    }

    pub(super) fn remove(&mut self, links: &mut Links, item: u32) {
        let [previous, next] = links.0[item as usize];
        match previous {
            NONE => self.head = next,
            _ => links.0[previous as usize][1] = next,
        }
        match next {
            NONE => self.tail = previous,
            _ => links.0[next as usize][0] = previous,
        }
        self.len -= 1;
    }
}

/// The place of an item that is in none of the [`Lists`].
pub(super) const NOWHERE: u32 = u32::MAX;

/// Numbered lists of one slab's items, each of which is in at most one.
pub(super) struct Lists {
    lists: Box<[List]>,
    links: Links,
    places: Box<[u32]>,
}

impl Lists {
    pub(super) fn new(lists: usize, items: usize) -> Self {
        let (lists, places) = (vec![List::default(); lists].into(), vec![NOWHERE; items].into());
        Self { lists, links: Links::new(items), places }
    }

    pub(super) fn len(&self) -> usize {
        self.lists.len()
    }

    pub(super) fn front(&self, place: u32) -> Option<u32> {
        self.lists.get(place as usize)?.front()
    }

    /// A place that is out of range takes it out of all.
    pub(super) fn file(&mut self, index: u32, place: u32) {
        let old = std::mem::replace(&mut self.places[index as usize], place);
        if let Some(list) = self.lists.get_mut(old as usize) {
            list.remove(&mut self.links, index);
        }
        if let Some(list) = self.lists.get_mut(place as usize) {
            list.push(&mut self.links, index);
        }
    }

    /// Calls `keeps` with each in a list, and drops those for which it is `false`.
    pub(super) fn sift(&mut self, place: u32, mut keeps: impl FnMut(u32) -> bool) {
        let mut next = self.front(place);
        while let Some(index) = next {
            next = self.links.next(index);
            if !keeps(index) {
                self.file(index, NOWHERE);
            }
        }
    }
}
