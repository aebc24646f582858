import static java.nio.charset.StandardCharsets.UTF_8;

import drover.Call;
import drover.Failure;
import drover.Json;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.regex.PatternSyntaxException;
import java.util.zip.GZIPInputStream;

/** Searches files line by line. Memory does not grow with the size of a file or of a line. */
public final class Worker {
    private static final int MAX_MATCHES = 1000;
    private static final int MAX_ERRORS = 20;
    private static final int SEARCHED_CHARS = 65_536;
    private static final int SHOWN_CHARS = 500;

    private final Matcher matcher;
    private final long limit;
    private final char[] buffer = new char[65_536];
    private final List<Object> matches = new ArrayList<>();
    private final List<Object> errors = new ArrayList<>();
    private int searched;
    private int failed;
    private long longLines;
    private boolean truncated;

    private Worker(Call call) {
        limit = call.integer("max_matches");
        if (limit < 1 || limit > MAX_MATCHES) {
            throw new Failure("max_matches must be from 1 to " + MAX_MATCHES);
        }
        int flags = call.bool("ignore_case") ? Pattern.CASE_INSENSITIVE | Pattern.UNICODE_CASE : 0;
        try {
            matcher = Pattern.compile(call.text("pattern"), flags).matcher("");
        } catch (PatternSyntaxException e) {
            throw new Failure("pattern is not a regular expression: " + e.getDescription());
        }
    }

    public static Object exec(Call call) throws IOException {
        return new Worker(call).searchAll(call.text("files"));
    }

    private Map<String, Object> searchAll(String glob) throws IOException {
        // As in a shell, a folder that cannot be listed does not fail the search.
        for (Path file : Glob.files(glob, this::note)) {
            try {
                search(file);
                searched++;
            } catch (IOException e) {
                note(file, e);
                failed++;
            }
            if (truncated) {
                break;
            }
        }
        Map<String, Object> result = Json.object(
                "files", searched, "matches", matches, "truncated", truncated,
                "long_lines", longLines, "errors", errors);
        if (failed > 0) {
            throw new Failure("could not read " + failed + " of the files", result);
        } else if (searched == 0) {
            throw new Failure("no file matches " + glob, result);
        }
        return result;
    }

    private void note(Path path, IOException error) {
        if (errors.size() < MAX_ERRORS) {
            errors.add(Json.object("file", path.toString(), "error", error.toString()));
        }
    }

    private void search(Path file) throws IOException {
        try (InputStream raw = Files.newInputStream(file);
                Reader in = new InputStreamReader(
                        file.toString().endsWith(".gz") ? new GZIPInputStream(raw, 65_536) : raw, UTF_8)) {
            // BufferedReader.readLine would hold a line of any length.
            StringBuilder line = new StringBuilder();
            long number = 0;
            for (int count = in.read(buffer); count >= 0 && !truncated; count = in.read(buffer)) {
                int start = 0;
                for (int i = 0; i < count && !truncated; i++) {
                    if (buffer[i] == '\n') {
                        append(line, start, i);
                        match(file, ++number, line);
                        line.setLength(0);
                        start = i + 1;
                    }
                }
                append(line, start, count);
            }
            if (line.length() > 0 && !truncated) {
                match(file, ++number, line);
            }
        }
    }

    /** Keeps one character too many, which marks the line as long. */
    private void append(StringBuilder line, int start, int end) {
        line.append(buffer, start, Math.min(end - start, SEARCHED_CHARS + 1 - line.length()));
    }

    private void match(Path file, long number, StringBuilder line) {
        if (line.length() > SEARCHED_CHARS) {
            longLines++;
            line.setLength(SEARCHED_CHARS);
        } else if (line.length() > 0 && line.charAt(line.length() - 1) == '\r') {
            line.setLength(line.length() - 1);
        }
        if (!matcher.reset(line).find()) {
            return;
        }
        truncated = matches.size() == limit;
        if (!truncated) {
            // Of a long line, show the part around the match.
            int from = Math.max(0, Math.min(matcher.start() - SHOWN_CHARS / 5, line.length() - SHOWN_CHARS));
            int to = Math.min(line.length(), from + SHOWN_CHARS);
            String text = (from > 0 ? "…" : "") + line.substring(from, to) + (to < line.length() ? "…" : "");
            matches.add(Json.object("file", file.toString(), "line", number, "text", text));
        }
    }
}
