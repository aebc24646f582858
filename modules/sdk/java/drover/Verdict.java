package drover;

import java.util.Map;

/** What a Processor has to say about a result. */
public final class Verdict {
    private final StringBuilder lines = new StringBuilder();

    /** Stores a record. */
    public Verdict record(Map<String, ?> record) {
        return add("record", record);
    }

    /** Fails the Worker's result. */
    public Verdict fail(String why) {
        return add("fail", why);
    }

    private Verdict add(String key, Object value) {
        lines.append(Json.write(Map.of(key, value))).append('\n');
        return this;
    }

    @Override
    public String toString() {
        return lines.toString();
    }
}
