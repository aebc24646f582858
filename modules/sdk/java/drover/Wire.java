package drover;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayOutputStream;
import java.nio.ByteBuffer;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.Map;

/** As much of Thrift's binary protocol as calls and replies need. */
final class Wire {
    static final int CALL = 0x80010001, REPLY = 0x80010002, EXCEPTION = 0x80010003;
    static final byte STOP = 0, BOOL = 2, BYTE = 3, DOUBLE = 4, I16 = 6, I32 = 8, I64 = 10, STRING = 11,
            STRUCT = 12, MAP = 13, SET = 14, LIST = 15, UUID = 16;

    private Wire() {}

    /** A struct's fields, by number. */
    static final class Fields {
        private final Map<Integer, Object> values = new HashMap<>();

        String string(int number, String otherwise) {
            return (String) values.getOrDefault(number, otherwise);
        }

        Integer integer(int number, Integer otherwise) {
            return (Integer) values.getOrDefault(number, otherwise);
        }

        Fields struct(int number) {
            return values.containsKey(number) ? (Fields) values.get(number) : new Fields();
        }

        @SuppressWarnings("unchecked")
        Map<String, String> map(int number) {
            return Collections.unmodifiableMap((Map<String, String>) values.getOrDefault(number, Map.of()));
        }
    }

    static String readString(ByteBuffer in) {
        int length = in.getInt();
        String text = new String(in.array(), in.position(), length, UTF_8);
        skip(in, length);
        return text;
    }

    static Fields readStruct(ByteBuffer in) {
        Fields fields = new Fields();
        for (byte type = in.get(); type != STOP; type = in.get()) {
            fields.values.put((int) in.getShort(), read(in, type));
        }
        return fields;
    }

    /** Reads a value. Those of types that no known field has are skipped. */
    private static Object read(ByteBuffer in, byte type) {
        switch (type) {
            case STRING:
                return readString(in);
            case STRUCT:
                return readStruct(in);
            case I32:
                return in.getInt();
            case MAP:
                byte keys = in.get();
                byte values = in.get();
                Map<Object, Object> map = new LinkedHashMap<>();
                for (int left = in.getInt(); left > 0; left--) {
                    map.put(read(in, keys), read(in, values));
                }
                return map;
            case SET:
            case LIST:
                byte items = in.get();
                for (int left = in.getInt(); left > 0; left--) {
                    read(in, items);
                }
                return null;
            case BOOL:
            case BYTE:
                return skip(in, 1);
            case I16:
                return skip(in, 2);
            case DOUBLE:
            case I64:
                return skip(in, 8);
            case UUID:
                return skip(in, 16);
            default:
                throw new IllegalArgumentException("unknown Thrift type " + type);
        }
    }

    private static Object skip(ByteBuffer in, int length) {
        in.position(in.position() + length);
        return null;
    }

    /** One framed message, put together in memory so that it takes one write. */
    static final class Message {
        private final ByteArrayOutputStream out = new ByteArrayOutputStream(256);

        Message(int kind, String name, int sequence) {
            integer(0).integer(kind).string(name).integer(sequence);
        }

        Message field(byte type, int number) {
            out.write(type);
            out.write(number >> 8);
            out.write(number);
            return this;
        }

        /** A string field, left out if it is null. */
        Message text(int number, String text) {
            return text == null ? this : field(STRING, number).string(text);
        }

        Message integer(int value) {
            out.writeBytes(ByteBuffer.allocate(4).putInt(value).array());
            return this;
        }

        Message stop() {
            out.write(STOP);
            return this;
        }

        byte[] frame() {
            byte[] frame = stop().out.toByteArray();
            ByteBuffer.wrap(frame).putInt(frame.length - 4);
            return frame;
        }

        private Message string(String text) {
            byte[] bytes = text.getBytes(UTF_8);
            integer(bytes.length).out.writeBytes(bytes);
            return this;
        }
    }
}
