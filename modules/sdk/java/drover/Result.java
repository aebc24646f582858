package drover;

import java.util.Map;

/** How a Worker's call ended on one host. */
public final class Result {
    public final Call call;
    public final String host;
    public final int durationMs;
    public final String text;
    /** Null if the Worker did not end by itself. */
    public final Integer exitCode;
    /** Null if there is none. */
    public final String error;

    Result(Wire.Fields fields) {
        call = new Call(fields.struct(1));
        host = fields.string(2, "");
        durationMs = fields.integer(3, 0);
        text = fields.string(4, "");
        exitCode = fields.integer(11, null);
        error = fields.string(12, null);
    }

    /** Whether the Worker succeeded. */
    public boolean ok() {
        return exitCode != null && exitCode == 0;
    }

    /** The result as a JSON object. For other values, use {@link Json#parse}. */
    public Map<String, Object> json() {
        return Json.asObject(Json.parse(text));
    }
}
