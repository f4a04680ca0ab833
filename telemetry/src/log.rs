//! The log, as text for people or as JSON for collectors.

use std::{fmt, io::IsTerminal, str::FromStr, sync::OnceLock};

use serde_json::{Map, Value};
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{
    EnvFilter, Layer, Registry,
    field::{RecordFields, Visit, VisitOutput},
    filter::{FilterExt, filter_fn},
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields, MakeWriter,
        format::{DefaultVisitor, JsonFields, Writer},
        time::{FormatTime, SystemTime},
    },
    registry::LookupSpan,
};

use crate::{phase, request};

/// openraft warns at every heartbeat that fails. The scheduler says each such thing once.
const DEFAULT_FILTER: &str = "warn,coppice=info,audit=info,openraft=off";
/// The prefix of span fields that only configure the exporter, and are left out of the log.
const OTEL_FIELD_PREFIX: &str = "otel.";

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogFormat {
    /// The variable that passes a worker's log format to its daemons. With a flag, a change of
    /// format would make the worker replace its running daemons.
    pub const VARIABLE: &str = "COPPICE_LOG_FORMAT";

    pub fn of_this_process() -> Self {
        FORMAT.get().copied().unwrap_or_default()
    }

    pub fn inherited() -> Self {
        std::env::var(Self::VARIABLE).ok().and_then(|name| name.parse().ok()).unwrap_or_default()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Json => "json",
        }
    }
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Text, Self::Json].into_iter();
        all.find(|format| format.name() == name).ok_or("write `text` or `json`")
    }
}

pub fn layer(
    format: LogFormat,
    exporting: bool,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl Layer<Registry> {
    _ = FORMAT.set(format);
    // Reporting internal errors would panic once the log's terminal, pipe or disk accepts no more.
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => {
            let lines = lines.with_target(false).with_ansi(std::io::stderr().is_terminal());
            lines.fmt_fields(TextFields).boxed()
        }
        LogFormat::Json => lines.fmt_fields(JsonFields::new()).event_format(JsonLine).boxed(),
    };
    let wanted = EnvFilter::try_from_env("COPPICE_LOG").unwrap_or_else(|_| DEFAULT_FILTER.into());
    // Request spans are enabled at every log level, so that each line has its request id. Phase
    // spans are enabled too, since a task spawned in a phase finds the id through them.
    let context = filter_fn(move |it| {
        it.target() == request::TARGET || exporting && it.target() == phase::TARGET
    });
    lines.with_filter(wanted.or(context.with_max_level_hint(Level::INFO)))
}

struct TextFields;

impl<'w> FormatFields<'w> for TextFields {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'w>, fields: R) -> fmt::Result {
        let mut text = DefaultVisitor::new(writer, true);
        fields.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if !field.name().starts_with(OTEL_FIELD_PREFIX) {
                text.record_debug(field, value);
            }
        });
        text.finish()
    }
}

/// Formats an event as one flat object. The library's formatter nests spans, so `request_id` would
/// have no fixed position.
struct JsonLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for JsonLine {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Map::new();
        let mut add = |fields: &str| {
            line.extend(serde_json::from_str::<Map<String, Value>>(fields).unwrap_or_default());
        };
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            add(span.extensions().get::<FormattedFields<JsonFields>>().map_or("", |it| it));
        }
        let (mut own, mut time) = (String::new(), String::new());
        context.format_fields(Writer::new(&mut own), event)?;
        add(&own);
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        line.retain(|name, _| !name.starts_with(OTEL_FIELD_PREFIX));
        line.insert("time".into(), time.into());
        line.insert("level".into(), event.metadata().level().as_str().to_lowercase().into());
        line.insert("target".into(), event.metadata().target().into());
        writeln!(writer, "{}", Value::Object(line))
    }
}

#[cfg(test)]
mod tests {
    use std::{io, sync::Arc};

    use parking_lot::Mutex;
    use tracing_subscriber::layer::SubscriberExt;

    use super::*;

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

    #[derive(Clone, Default)]
    struct Buffer(Arc<Mutex<Vec<u8>>>);

    impl io::Write for Buffer {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn line(format: LogFormat, message: &str) -> String {
        let buffer = Buffer::default();
        let written = buffer.0.clone();
        let log = tracing_subscriber::registry().with(layer(format, false, move || buffer.clone()));
        tracing::subscriber::with_default(log, || {
            let mut parent = format!("00-{TRACE}-00f067aa0ba902b7-01");
            let span = crate::request_span("worker", format_args!("start"), "5f0c", &mut parent);
            span.in_scope(|| tracing::error!(count = 3, "{message}"));
        });
        String::from_utf8(written.lock().clone()).unwrap()
    }

    #[test]
    fn a_json_line_is_one_flat_object_whatever_its_message() {
        let message = "two\nlines \"},\u{1b}[2J";
        let line = line(LogFormat::Json, message);
        assert_eq!(line.lines().count(), 1);
        let read: Value = serde_json::from_str(&line).unwrap();
        assert_eq!((&read["request_id"], &read["trace_id"]), (&"5f0c".into(), &TRACE.into()));
        assert_eq!((&read["message"], &read["count"]), (&message.into(), &3.into()));
        assert!(read["level"] == "error" && !line.contains(OTEL_FIELD_PREFIX), "{line}");
    }

    #[test]
    fn a_text_line_names_its_request() {
        let line = line(LogFormat::Text, "it broke");
        assert!(["5f0c", TRACE, "it broke"].iter().all(|part| line.contains(part)), "{line}");
        assert!(!line.contains(OTEL_FIELD_PREFIX), "{line}");
    }
}
