//! Hands a watch's events to its caller, and remembers which troubles the caller has been told of.

use std::{collections::BTreeMap, marker::PhantomData};

use super::event::{Event, Listing, Name, Notices, Unreadable};

pub struct Subscriber<T, F> {
    each: F,
    unreadable: BTreeMap<Name, Unreadable>,
    notices: Notices,
    kept: PhantomData<fn(T)>,
}

impl<T, F: FnMut(Event<T>)> Subscriber<T, F> {
    pub fn new(each: F) -> Self {
        Self { each, unreadable: BTreeMap::new(), notices: Notices::default(), kept: PhantomData }
    }

    pub fn is_interrupted(&self) -> bool {
        self.notices.interruption.is_some()
    }

    pub fn listed(&mut self, listing: Listing<T>) {
        let known = std::mem::replace(&mut self.unreadable, listing.unreadable.clone());
        for new in self.unreadable.values().filter(|it| known.get(&it.name).is_none_or(|old| old.uid != it.uid)) {
            (self.each)(Event::Unreadable(new.clone()));
        }
        (self.each)(Event::Listed(listing));
        self.notify(None);
    }

    pub fn changed(&mut self, name: Name, version: u64, object: Option<T>) {
        let was_unreadable = self.unreadable.remove(&name).is_some();
        (self.each)(Event::Changed { name, version, object });
        if was_unreadable {
            self.notify(None);
        }
    }

    pub fn cannot_read(&mut self, object: Unreadable) {
        if self.unreadable.insert(object.name.clone(), object.clone()).is_none() {
            (self.each)(Event::Unreadable(object));
        }
        self.notify(None);
    }

    pub fn connected(&mut self) {
        self.notify(None);
    }

    /// `interruption` is None if the kind is not installed.
    pub fn failed(&mut self, interruption: Option<String>, is_forbidden: bool) {
        let is_installed = interruption.is_some();
        self.notify(interruption.map(|why| (why, is_forbidden)));
        (self.each)(Event::Failed { is_installed });
    }

    fn notify(&mut self, interruption: Option<(String, bool)>) {
        let unreadable = self.unreadable.values().next().map(|first| match self.unreadable.len() - 1 {
            0 => first.to_string(),
            others => format!("{first}; {others} more of its kind cannot be read either"),
        });
        let (interruption, is_forbidden) = interruption.unzip();
        let notices = Notices { interruption, is_forbidden: is_forbidden == Some(true), unreadable };
        if notices != self.notices {
            self.notices = notices.clone();
            (self.each)(Event::Notices(notices));
        }
    }
}
