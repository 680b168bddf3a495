//! Enums whose numbers are part of a format.

/// Declares a `repr(u8)` enum with `from_number`, so that each number is written once.
macro_rules! numbered {
    ($(#[$meta:meta])* enum $name:ident { $($(#[$each:meta])* $variant:ident = $number:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub(crate) enum $name { $($(#[$each])* $variant = $number,)* }

        impl $name {
            #[inline]
            pub(crate) const fn from_number(number: u8) -> Option<Self> {
                match number { $($number => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
