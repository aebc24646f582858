import drover.Failure;
import java.io.IOException;
import java.nio.file.FileSystemLoopException;
import java.nio.file.FileVisitOption;
import java.nio.file.FileVisitResult;
import java.nio.file.Files;
import java.nio.file.NoSuchFileException;
import java.nio.file.Path;
import java.nio.file.PathMatcher;
import java.nio.file.SimpleFileVisitor;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.Set;
import java.util.SortedSet;
import java.util.TreeSet;
import java.util.function.BiConsumer;
import java.util.regex.PatternSyntaxException;

final class Glob {
    private static final int MAX_FILES = 100_000;

    private Glob() {}

    /** The regular files that match, in order. Pipes and devices are left out: they may never end. */
    static SortedSet<Path> files(String glob, BiConsumer<Path, IOException> unreadable) throws IOException {
        Path whole = Path.of(glob);
        if (!whole.isAbsolute()) {
            throw new Failure("files must be an absolute path");
        }
        PathMatcher matcher;
        try {
            matcher = whole.getFileSystem().getPathMatcher("glob:" + whole);
        } catch (PatternSyntaxException e) {
            throw new Failure("files is not a glob: " + e.getDescription());
        }
        // Walk no more of the tree than the glob can match.
        Path base = whole.getRoot();
        for (Path name : whole) {
            if (name.toString().matches(".*[*?\\[{\\\\].*")) {
                break;
            }
            base = base.resolve(name);
        }
        int depth = glob.contains("**") ? Integer.MAX_VALUE : whole.getNameCount() - base.getNameCount();

        SortedSet<Path> files = new TreeSet<>();
        Files.walkFileTree(base, Set.of(FileVisitOption.FOLLOW_LINKS), depth, new SimpleFileVisitor<>() {
            @Override
            public FileVisitResult visitFile(Path file, BasicFileAttributes attributes) {
                if (attributes.isRegularFile() && matcher.matches(file)) {
                    files.add(file);
                }
                if (files.size() > MAX_FILES) {
                    throw new Failure("more than " + MAX_FILES + " files match " + glob);
                }
                return FileVisitResult.CONTINUE;
            }

            @Override
            public FileVisitResult visitFileFailed(Path file, IOException error) {
                if (!(error instanceof NoSuchFileException || error instanceof FileSystemLoopException)) {
                    unreadable.accept(file, error);
                }
                return FileVisitResult.CONTINUE;
            }
        });
        return files;
    }
}
