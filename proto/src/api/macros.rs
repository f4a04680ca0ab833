//! The shapes that several of the API's types share.

/// Setters for optional fields. Those marked `into` take whatever converts, such as a `&str`.
macro_rules! setters {
    () => {};
    (into $field:ident: $type:ty; $($rest:tt)*) => {
        #[must_use]
        pub fn $field(mut self, $field: impl Into<$type>) -> Self {
            self.$field = Some($field.into());
            self
        }
        setters!($($rest)*);
    };
    (entry $setter:ident in $field:ident; $($rest:tt)*) => {
        #[must_use]
        pub fn $setter(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
            self.$field.insert(name.into(), value.into());
            self
        }
        setters!($($rest)*);
    };
    ($field:ident: $type:ty; $($rest:tt)*) => {
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = Some($field);
            self
        }
        setters!($($rest)*);
    };
}

/// An enum that a later server may add to. Its schema is a plain string, so that generated
/// clients accept the additions too.
macro_rules! open_enum {
    ($(#[doc = $doc:literal])* $name:ident {
        $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)*
    }) => {
        $(#[doc = $doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant,)*
            /// One that this build does not know.
            #[serde(other, rename = "unknown")]
            Unknown,
        }

        impl $name {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                    Self::Unknown => "unknown",
                }
            }

            fn known() -> String {
                [$($text),*].join(", ")
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = crate::Error;

            fn from_str(text: &str) -> crate::Result<Self> {
                match text {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(crate::Code::InvalidRequest
                        .because(format!("{text:?} is none of {}", Self::known()))),
                }
            }
        }

        impl utoipa::ToSchema for $name {}

        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                let about = concat!($($doc),*).trim();
                let text = format!("{about} One of {}. More may be added.", Self::known());
                utoipa::openapi::ObjectBuilder::new()
                    .schema_type(utoipa::openapi::Type::String)
                    .description(Some(text))
                    .into()
            }
        }
    };
}

/// A request that ends with the lifetime fields. They are written into each struct because
/// `serde(flatten)` loses the name of a field whose value is wrong.
macro_rules! with_lifetime {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($fields)*
            /// Seconds from create, resume or this change until `on_ttl` happens. Null means never.
            #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<u32>)]
            pub ttl_s: Option<Option<u32>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub on_ttl: Option<OnTtl>,
            /// Suspend after this many idle seconds. Null means never.
            #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<u32>)]
            pub idle_suspend_s: Option<Option<u32>>,
            /// Whether a request wakes the sandbox when a timer suspended it. At first it does.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub auto_resume: Option<bool>,
            /// Delete after this many seconds of suspension. Null means never.
            #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<u32>)]
            pub retain_s: Option<Option<u32>>,
            /// The longest that a change goes without a checkpoint. Null means none are taken. A
            /// create that leaves it out gets the tenant's default.
            #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<u32>)]
            pub checkpoint_s: Option<Option<u32>>,
            /// If its worker falls silent, restore the last checkpoint on another.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub failover: Option<bool>,
            /// Make each command a step, and keep this many steps. Null means no timeline.
            #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<u32>)]
            pub timeline: Option<Option<u32>>,
            /// Keep its history and its last disk for this many seconds after it is deleted. Null
            /// means that a delete drops them.
            #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
            #[schema(value_type = Option<u32>)]
            pub history_s: Option<Option<u32>>,
        }

        /// Each time takes a number of seconds, or `None` for never. `timeline` takes a number of
        /// steps, or `None` for no timeline.
        impl $name {
            setters! {
                into ttl_s: Option<u32>;
                on_ttl: OnTtl;
                into idle_suspend_s: Option<u32>;
                auto_resume: bool;
                into retain_s: Option<u32>;
                into checkpoint_s: Option<u32>;
                failover: bool;
                into timeline: Option<u32>;
                into history_s: Option<u32>;
            }
        }

        impl From<&$name> for LifetimeChange {
            fn from(request: &$name) -> Self {
                let seconds = |value| lifetime_change::Seconds { value };
                Self {
                    ttl_s: request.ttl_s.map(seconds),
                    suspend_on_ttl: request.on_ttl.map(|action| action == OnTtl::Suspend),
                    idle_suspend_s: request.idle_suspend_s.map(seconds),
                    auto_resume: request.auto_resume,
                    retain_s: request.retain_s.map(seconds),
                    checkpoint_s: request.checkpoint_s.map(seconds),
                    failover: request.failover,
                    timeline: request.timeline.map(seconds),
                    history_s: request.history_s.map(seconds),
                    ..Self::default()
                }
            }
        }
    };
}
