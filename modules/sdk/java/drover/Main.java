package drover;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.FileDescriptor;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.Map;

/**
 * Serves a module's parts, which are public classes in the default package:
 *
 * <pre>
 * Worker      public static Object exec(Call call)
 * Processor   public static Verdict exec(Result result)
 * Tasker      public static Object exec()
 * </pre>
 *
 * Text is returned as it is, null as nothing, and anything else as JSON. What a part prints is its log.
 */
public final class Main {
    private static final int UNKNOWN_METHOD = 1;
    private static final Map<String, String> PARTS =
            Map.of("Worker:exec", "Worker", "Processor:exec", "Processor", "Tasker:exec", "Tasker");
    private static final Map<String, Method> LOADED = new HashMap<>();

    private Main() {}

    public static void main(String[] args) {
        System.setOut(log(FileDescriptor.out));
        System.setErr(log(FileDescriptor.err));
        int status = 0;
        try {
            serve();
        } catch (EOFException e) {
            // There are no more calls.
        } catch (Throwable e) {
            e.printStackTrace();
            status = 1;
        }
        // Without waiting for threads or shutdown hooks that the module left.
        Runtime.getRuntime().halt(status);
    }

    private static PrintStream log(FileDescriptor stream) {
        return new PrintStream(new BufferedOutputStream(new FileOutputStream(stream)), true, UTF_8);
    }

    private static void serve() throws IOException {
        try (DataInputStream calls = new DataInputStream(
                        new BufferedInputStream(new FileInputStream(System.getenv("DROVER_CALLS"))));
                OutputStream replies = new FileOutputStream(System.getenv("DROVER_REPLIES"))) {
            while (true) {
                byte[] frame = new byte[calls.readInt()];
                calls.readFully(frame);
                byte[] reply = answer(ByteBuffer.wrap(frame)).frame();
                // An interrupt that one call left must not reach the next.
                Thread.interrupted();
                System.out.flush();
                System.err.flush();
                replies.write(reply);
            }
        }
    }

    private static Wire.Message answer(ByteBuffer frame) throws IOException {
        if (frame.getInt() != Wire.CALL) {
            throw new IOException("not a Thrift call");
        }
        String name = Wire.readString(frame);
        int sequence = frame.getInt();
        if (!PARTS.containsKey(name)) {
            Wire.Message unknown = new Wire.Message(Wire.EXCEPTION, name, sequence);
            return unknown.text(1, "unknown method " + name).field(Wire.I32, 2).integer(UNKNOWN_METHOD);
        }
        Wire.Fields argument = Wire.readStruct(frame).struct(1);
        String message;
        String output = null;
        String trace = null;
        // Nested, because a Failure's result may itself not be JSON.
        try {
            try {
                String result = render(run(PARTS.get(name), argument));
                return new Wire.Message(Wire.REPLY, name, sequence).text(0, result);
            } catch (Failure failure) {
                message = String.valueOf(failure.getMessage());
                output = failure.result == null ? null : render(failure.result);
            }
        } catch (Throwable error) {
            StringWriter stack = new StringWriter();
            error.printStackTrace(new PrintWriter(stack));
            trace = stack.toString();
            // This error has no message of its own.
            boolean wrapped = error instanceof ExceptionInInitializerError && error.getCause() != null;
            message = (wrapped ? error.getCause() : error).toString().lines().findFirst().orElse("");
        }
        Wire.Message reply = new Wire.Message(Wire.REPLY, name, sequence);
        return reply.field(Wire.STRUCT, 1).text(1, message).text(2, output).text(3, trace).stop();
    }

    private static Object run(String part, Wire.Fields argument) throws Throwable {
        try {
            switch (part) {
                case "Worker":
                    return load(part, Call.class).invoke(null, new Call(argument));
                case "Processor":
                    return load(part, Result.class).invoke(null, new Result(argument));
                default:
                    return load(part).invoke(null);
            }
        } catch (InvocationTargetException e) {
            throw e.getCause();
        }
    }

    private static Method load(String part, Class<?>... parameters) throws ReflectiveOperationException {
        Method exec = LOADED.get(part);
        if (exec == null) {
            exec = Class.forName(part).getMethod("exec", parameters);
            if (!Modifier.isStatic(exec.getModifiers())) {
                throw new Failure(part + ".exec must be static");
            }
            LOADED.put(part, exec);
        }
        return exec;
    }

    private static String render(Object value) {
        if (value == null) {
            return "";
        }
        boolean text = value instanceof CharSequence || value instanceof Verdict;
        return text ? value.toString() : Json.write(value);
    }
}
