package drover;

import java.lang.reflect.Array;
import java.math.BigInteger;
import java.util.ArrayList;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** JSON as plain Java values: Map, List, String, Number, Boolean and null. */
public final class Json {
    private static final int MAX_DEPTH = 256;

    private Json() {}

    /** An object from keys and values in turn. Unlike Map.of, it keeps their order and takes null. */
    public static Map<String, Object> object(Object... pairs) {
        if (pairs.length % 2 != 0) {
            throw new IllegalArgumentException("the last key has no value");
        }
        Map<String, Object> object = new LinkedHashMap<>();
        for (int i = 0; i < pairs.length; i += 2) {
            object.put((String) pairs[i], pairs[i + 1]);
        }
        return object;
    }

    /** Casts a value that {@link #parse} returned. */
    @SuppressWarnings("unchecked")
    public static Map<String, Object> asObject(Object value) {
        if (!(value instanceof Map)) {
            throw new IllegalArgumentException("not a JSON object");
        }
        return (Map<String, Object>) value;
    }

    /** Whole numbers become Long, or BigInteger if they must. Others become Double. */
    public static Object parse(String text) {
        Parser parser = new Parser(text);
        Object value = parser.value(0);
        parser.skipSpace();
        parser.require(parser.at == text.length());
        return value;
    }

    /** Also takes arrays, collections and enums. */
    public static String write(Object value) {
        StringBuilder out = new StringBuilder();
        write(out, value, 0);
        return out.toString();
    }

    private static void write(StringBuilder out, Object value, int depth) {
        if (depth > MAX_DEPTH) {
            throw new IllegalArgumentException("the value is nested too deeply, or contains itself");
        } else if (value == null || value instanceof Boolean) {
            out.append(value);
        } else if (value instanceof Number) {
            if (!Double.isFinite(((Number) value).doubleValue())) {
                throw new IllegalArgumentException("JSON has no " + value);
            }
            out.append(value);
        } else if (value instanceof CharSequence || value instanceof Character || value instanceof Enum) {
            quote(out, value.toString());
        } else if (value instanceof Map) {
            String comma = "";
            out.append('{');
            for (Map.Entry<?, ?> entry : ((Map<?, ?>) value).entrySet()) {
                quote(out.append(comma), String.valueOf(entry.getKey()));
                write(out.append(':'), entry.getValue(), depth + 1);
                comma = ",";
            }
            out.append('}');
        } else if (value instanceof Collection) {
            write(out, ((Collection<?>) value).toArray(), depth);
        } else if (value.getClass().isArray()) {
            out.append('[');
            for (int i = 0; i < Array.getLength(value); i++) {
                write(out.append(i == 0 ? "" : ","), Array.get(value, i), depth + 1);
            }
            out.append(']');
        } else {
            throw new IllegalArgumentException("cannot write a " + value.getClass().getName() + " as JSON");
        }
    }

    private static void quote(StringBuilder out, String text) {
        out.append('"');
        for (int i = 0; i < text.length(); i++) {
            char c = text.charAt(i);
            if (c == '"' || c == '\\') {
                out.append('\\').append(c);
            } else if (c == '\n') {
                out.append("\\n");
            } else if (c < ' ') {
                out.append(c < 16 ? "\\u000" : "\\u00").append(Integer.toHexString(c));
            } else {
                out.append(c);
            }
        }
        out.append('"');
    }

    private static final class Parser {
        private static final Pattern NUMBER = Pattern.compile("-?(?:0|[1-9]\\d*)(\\.\\d+)?([eE][+-]?\\d+)?");

        private final String text;
        private int at;

        Parser(String text) {
            this.text = text;
        }

        Object value(int depth) {
            require(depth <= MAX_DEPTH);
            if (eat("{")) {
                Map<String, Object> object = new LinkedHashMap<>();
                while (!eat("}")) {
                    require((object.isEmpty() || eat(",")) && eat("\""));
                    String key = string();
                    require(eat(":"));
                    object.put(key, value(depth + 1));
                }
                return object;
            } else if (eat("[")) {
                List<Object> list = new ArrayList<>();
                while (!eat("]")) {
                    require(list.isEmpty() || eat(","));
                    list.add(value(depth + 1));
                }
                return list;
            } else if (eat("\"")) {
                return string();
            } else if (eat("true")) {
                return true;
            } else if (eat("false")) {
                return false;
            }
            return eat("null") ? null : number();
        }

        private Object number() {
            Matcher number = NUMBER.matcher(text).region(at, text.length());
            require(number.lookingAt());
            at = number.end();
            if (number.group(1) != null || number.group(2) != null) {
                return Double.valueOf(number.group());
            }
            BigInteger whole = new BigInteger(number.group());
            return whole.bitLength() < Long.SIZE ? Long.valueOf(whole.longValue()) : whole;
        }

        private String string() {
            StringBuilder out = new StringBuilder();
            for (char c = next(); c != '"'; c = next()) {
                require(c >= ' ');
                out.append(c == '\\' ? escaped() : c);
            }
            return out.toString();
        }

        private char escaped() {
            char c = next();
            if (c != 'u') {
                int known = "\"\\/bfnrt".indexOf(c);
                require(known >= 0);
                return "\"\\/\b\f\n\r\t".charAt(known);
            }
            int code = 0;
            for (int i = 0; i < 4; i++) {
                int digit = Character.digit(next(), 16);
                require(digit >= 0);
                code = code * 16 + digit;
            }
            return (char) code;
        }

        private char next() {
            require(at < text.length());
            return text.charAt(at++);
        }

        private boolean eat(String token) {
            skipSpace();
            boolean found = text.startsWith(token, at);
            at += found ? token.length() : 0;
            return found;
        }

        void skipSpace() {
            while (at < text.length() && " \t\r\n".indexOf(text.charAt(at)) >= 0) {
                at++;
            }
        }

        void require(boolean valid) {
            if (!valid) {
                throw new IllegalArgumentException("not valid JSON at character " + at);
            }
        }
    }
}
