//! What the display shows, as text and as a picture.

use std::io::Write;

use font8x8::{BASIC_FONTS, BLOCK_FONTS, BOX_FONTS, GREEK_FONTS, LATIN_FONTS, UnicodeFonts};

use crate::error::{Context, Result};

/// Code page 437 below the space, and from 0x7f up.
const LOW_GLYPHS: &str = " ☺☻♥♦♣♠•◘○◙♂♀♪♫☼►◄↕‼¶§▬↨↑↓→←∟↔▲▼";
const HIGH_GLYPHS: &str = "⌂ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐└┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀\
                           αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■ ";
const CELL_WIDTH: usize = 8;
const CELL_HEIGHT: usize = 16;

pub(super) type Rgb = [u8; 3];

/// It has at least one whole row.
pub(crate) enum Screen {
    /// Each cell is a character and its colours.
    Text {
        columns: usize,
        cells: Vec<[u8; 2]>,
    },
    Pixels {
        width: usize,
        pixels: Vec<Rgb>,
    },
}

fn character(code: u8) -> char {
    let glyph = match code {
        ..0x20 => LOW_GLYPHS.chars().nth(code.into()),
        0x7f.. => HIGH_GLYPHS.chars().nth(usize::from(code) - 0x7f),
        _ => None,
    };
    glyph.unwrap_or(code.into())
}

/// One of the 16 colours of text.
pub(super) fn text_colour(number: u8) -> Rgb {
    const BROWN: u8 = 6;
    let level = |bit: u8| (number >> bit & 1) * 0xaa + (number >> 3 & 1) * 0x55;
    [level(2), if number == BROWN { 0x55 } else { level(1) }, level(0)]
}

impl Screen {
    /// Its lines, without spaces at their ends or empty ones at the bottom. `None` for graphics.
    pub fn text(&self) -> Option<String> {
        let Self::Text { columns, cells } = self else { return None };
        let line =
            |row: &[[u8; 2]]| String::from_iter(row.iter().map(|[code, _]| character(*code))).trim_end().to_owned();
        let text = Vec::from_iter(cells.chunks(*columns).map(line)).join("\n");
        Some(String::from_iter(text.trim_end().lines().flat_map(|line| [line, "\n"])))
    }

    pub fn write_png(&self, out: &mut dyn Write) -> Result<()> {
        let (width, pixels) = match self {
            Self::Text { columns, cells } => (columns * CELL_WIDTH, &draw(*columns, cells)),
            Self::Pixels { width, pixels } => (*width, pixels),
        };
        let mut encoder = png::Encoder::new(out, width as u32, (pixels.len() / width) as u32);
        encoder.set_color(png::ColorType::Rgb);
        let written = encoder.write_header().and_then(|mut writer| writer.write_image_data(pixels.as_flattened()));
        written.context("cannot write the picture")
    }
}

fn draw(columns: usize, cells: &[[u8; 2]]) -> Vec<Rgb> {
    let glyph = |c: char| {
        let fonts = [BASIC_FONTS.get(c), BOX_FONTS.get(c), BLOCK_FONTS.get(c), LATIN_FONTS.get(c), GREEK_FONTS.get(c)];
        fonts.into_iter().flatten().next().or_else(|| BASIC_FONTS.get('?')).unwrap_or_default()
    };
    let mut pixels = Vec::new();
    for row in cells.chunks(columns) {
        let row = Vec::from_iter(row.iter().map(|[code, colours]| (glyph(character(*code)), *colours)));
        for (y, (glyph, colours)) in (0..CELL_HEIGHT).flat_map(|y| row.iter().map(move |cell| (y, cell))) {
            let colour = |x: usize| if glyph[y / 2] >> x & 1 == 1 { colours & 15 } else { colours >> 4 & 7 };
            pixels.extend((0..CELL_WIDTH).map(colour).map(text_colour));
        }
    }
    pixels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_are_those_of_code_page_437_and_never_controls() {
        let iconv = "printf \"$(printf '\\\\%o' $(seq 128 254))\" | iconv -f CP437 -t UTF-8";
        let expected = crate::symbols::tests::Workshop::new().run(iconv);
        assert_eq!(String::from_iter((128..=254).map(character)), expected);
        assert!(!(0..=255).map(character).any(crate::text::steers_terminal));
    }

    #[test]
    fn text_is_trimmed_and_drawn_in_its_colours() {
        let screen =
            Screen::Text { columns: 2, cells: vec![[0, 7], [0, 7], [0xdb, 0x1e], [b' ', 0x1e], [0, 7], [0, 7]] };
        assert_eq!(screen.text().unwrap(), "\n█\n");
        let mut file = Vec::new();
        screen.write_png(&mut file).unwrap();
        let mut reader = png::Decoder::new(std::io::Cursor::new(file)).read_info().unwrap();
        let mut pixels = vec![0; 16 * 48 * 3];
        assert_eq!(reader.next_frame(&mut pixels).map(|it| (it.width, it.height)).unwrap(), (16, 48));
        let (yellow, blue) = ([0xff, 0xff, 0x55], [0, 0, 0xaa]);
        assert_eq!(pixels.as_chunks::<3>().0[16 * 20..][7..9], [yellow, blue]);
    }
}
