package drover;

import java.util.Map;

/** What a Worker is asked to do. Parameters have been validated, and defaults filled in. */
public final class Call {
    public final String module;
    public final String id;
    /** Null outside a job. */
    public final String jobId;
    public final Map<String, String> params;
    public final Map<String, String> variables;
    public final Map<String, String> secrets;

    Call(Wire.Fields fields) {
        module = fields.string(1, "");
        id = fields.string(2, "");
        params = fields.map(3);
        jobId = fields.string(10, null);
        variables = fields.map(15);
        secrets = fields.map(17);
    }

    public String text(String name) {
        String text = params.get(name);
        if (text == null) {
            throw new Failure("there is no parameter " + name);
        }
        return text;
    }

    public long integer(String name) {
        try {
            return Long.parseLong(text(name));
        } catch (NumberFormatException e) {
            throw new Failure("the parameter " + name + " is not an integer");
        }
    }

    public double number(String name) {
        try {
            return Double.parseDouble(text(name));
        } catch (NumberFormatException e) {
            throw new Failure("the parameter " + name + " is not a number");
        }
    }

    public boolean bool(String name) {
        String text = text(name);
        if (!text.equals("true") && !text.equals("false")) {
            throw new Failure("the parameter " + name + " is not true or false");
        }
        return text.equals("true");
    }
}
